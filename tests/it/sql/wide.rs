//! The wide benchmark's tables and queries, at a tiny scale.

#[path = "../../../benches/wide/queries.rs"]
#[allow(dead_code, reason = "no shell is run")]
mod queries;
#[path = "../../../benches/wide/tables.rs"]
mod tables;
#[path = "../../../benches/wide/values.rs"]
mod values;

use std::path::Path;

use self::queries::Query;
use super::support::{Folder, Side, run, stock};
use super::tpch::queries::run as outcome_of;

/// What leaves the device before its end, and a word of the reason.
const ON_HOST: [(&str, &str); 5] = [
    ("star/ranked-rollup", "Window"),
    ("star/running-total", "Window"),
    ("star/best-items", "Window"),
    ("star/window-over-sales", "Window"),
    ("logs/percentiles", "median"),
];

#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn every_query_equals_stock_and_only_the_known_leave_the_device() {
    let (folder, ours, stock) = (Folder::new(), Side::Device.session(), stock());
    let folder = folder.path("");
    tables::generate(Path::new(&folder), 3000).unwrap();
    run(&ours, "set gpu.verify = false").await;
    let mut surprises = Vec::new();
    for query in Query::all() {
        for table in query.tables() {
            let path = tables::path(Path::new(&folder), table);
            let path = path.display();
            let create = format!(
                "create external table if not exists {table} stored as parquet location '{path}'"
            );
            run(&ours, &create).await;
            run(&stock, &create).await;
        }
        let name = query.name.as_str();
        let expected = outcome_of(&stock, query.sql).await.expect(name);
        let outcome = outcome_of(&ours, query.sql).await.expect(name);
        assert_eq!(outcome.rows.len(), expected.rows.len(), "{name}");
        assert!(
            !query.is_determined() || outcome.has_same_rows(&expected),
            "{name}"
        );
        let reasons = outcome.operators_on_host.join("; ");
        let is_known = match ON_HOST.iter().find(|(known, _)| *known == name) {
            Some((_, word)) => reasons.contains(word),
            None => reasons.is_empty(),
        };
        surprises.extend((!is_known).then(|| format!("{name}: {reasons}")));
    }
    assert_eq!(surprises, [""; 0]);
}
