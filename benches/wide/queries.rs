//! The queries of sql/wide. In each file, a comment names the query that follows it.

use super::tables::TABLES;

const SETS: [(&str, &str); 4] = [
    ("visits", include_str!("../../sql/wide/visits.sql")),
    ("star", include_str!("../../sql/wide/star.sql")),
    ("logs", include_str!("../../sql/wide/logs.sql")),
    ("rows", include_str!("../../sql/wide/rows.sql")),
];

pub struct Query {
    /// Its set's and its own, as in `star/rollup`.
    pub name: String,
    pub sql: &'static str,
}

impl Query {
    pub fn all() -> impl Iterator<Item = Self> {
        SETS.into_iter().flat_map(|(set, text)| {
            let queries = text.split("-- ").filter_map(|it| it.split_once('\n'));
            queries.map(move |(name, sql)| Self {
                name: format!("{set}/{name}"),
                sql: sql.trim_end(),
            })
        })
    }

    /// The names of the tables that it reads.
    pub fn tables(&self) -> impl Iterator<Item = &'static str> {
        let words = self
            .sql
            .split(|it: char| !it.is_alphanumeric() && it != '_');
        let names = TABLES.iter().map(|table| table.name);
        names.filter(move |name| words.clone().any(|word| word == *name))
    }

    /// Too many rows for a shell to print.
    pub fn gives_whole_table(&self) -> bool {
        self.name.starts_with("rows/all-")
    }

    /// Whether every engine must give the same rows.
    pub fn is_determined(&self) -> bool {
        self.sql.contains("order by") || !self.sql.contains("limit")
    }
}
