//! Seeded random queries over random tables. `RANDOM_QUERIES=10..20` runs those seeds.

use std::ops::Range;

use itertools::Itertools;
use rand::prelude::*;

use super::{Both, TINY_BATCHES, assert_on_device};
use crate::random::seeded;
use crate::sql::support::{run, try_run};

#[derive(Clone, Copy)]
enum Type {
    Integer,
    Float,
    Decimal,
    Text,
    Boolean,
    Date,
    Zoned,
}
use Type::*;

const TYPES: [Type; 7] = [Integer, Float, Decimal, Text, Boolean, Date, Zoned];

/// The columns and literals of a type, and its other forms. A letter after `$` stands for an
/// operand of that type.
fn grammar(of: Type) -> (&'static str, &'static str, &'static str) {
    match of {
        Integer => (
            "k;n;id;tiny",
            "0;1;-2;40",
            "$i + $i;$i * $i;$i / nullif($i, 0);$i % 5;length($t);extract(month from $d);try_cast($m as int);strpos($t, $t);extract(week from $d);extract(hour from $z);extract(millisecond from $z)",
        ),
        Float => (
            "x",
            "0.5;-8.0",
            "$f + $f;$f * 2.0;cast($i as double);floor($f) + 0.5;round($f) + 0.5;trunc($f * 0.25) + 0.5;signum($f);abs($f) % 2.5;nullif($f, $f)",
        ),
        Decimal => (
            "d",
            "1.25::decimal(5, 2)",
            "$m + $m;$m - cast($i as decimal(20, 0));$m * 0.5::decimal(2, 1);abs($m);round($m, 1);trunc($m)",
        ),
        Text => (
            "s;phrase;label",
            "'a';'thirteen byte';''",
            "substr($t, $i);substr($t, 2, 14);nullif($t, $t);upper($t);concat($t, $t);$t || $t;right($t, $i);replace($t, $t, $t);split_part($t, 'e', -2);regexp_replace($t, '(.)e', 'e\\1', 'g')",
        ),
        Date => (
            "dt",
            "date '2001-02-03'",
            "$d + interval '1 month';cast($z as date)",
        ),
        Zoned => (
            "zoned",
            "",
            "$z - interval '1 month 5 hours';date_trunc('day', $z);date_bin(interval '7 hours', $z)",
        ),
        Boolean => (
            "b",
            "",
            "$i < $i;$i = $i;$f >= $f;$m > $m;$t <= $t;$t <> $t;$d > $d;$b and $b;$b or $b;not $b;$i is null;$t like '%a%';$t ~ 'e+n.';$i in (0, 1, 2, 3, 5);$i is distinct from $i;$f in (0.5, 1.0, -8.0, 2.25);$z < $z",
        ),
    }
}

struct Generator {
    rng: StdRng,
    /// The aliases whose columns are in scope.
    tables: Vec<&'static str>,
}

impl Generator {
    fn pick(&mut self, choices: &'static str) -> &'static str {
        choices.split(';').choose(&mut self.rng).unwrap()
    }

    fn expr(&mut self, of: Type, depth: usize) -> String {
        let (columns, literals, forms) = grammar(of);
        if depth == 0 {
            return match !literals.is_empty() && self.rng.random_bool(0.2) {
                true => format!("({})", self.pick(literals)),
                false => {
                    let table = *self.tables.choose(&mut self.rng).unwrap();
                    format!("{table}.{}", self.pick(columns))
                }
            };
        }
        let form = match self.rng.random_bool(0.25) {
            true => self.pick(
                "case when $b then $_ else $_ end;case when $b then $_ end;coalesce($_, $_);\
                 greatest($_, $_);least($_, $_);case $f when $f then $_ else $_ end",
            ),
            false => self.pick(forms),
        };
        let mut parts = form.split('$');
        let mut text = parts.next().unwrap().to_owned();
        for part in parts {
            let operand = "ifmtbdz".find(&part[..1]).map_or(of, |index| TYPES[index]);
            let depth = self.rng.random_range(0..depth);
            text = text + &self.expr(operand, depth) + &part[1..];
        }
        format!("({text})")
    }

    fn any(&mut self) -> String {
        let (of, depth) = (
            *TYPES.choose(&mut self.rng).unwrap(),
            self.rng.random_range(0..3),
        );
        self.expr(of, depth)
    }

    fn several(&mut self, count: Range<usize>, one: fn(&mut Self) -> String) -> Vec<String> {
        (0..self.rng.random_range(count))
            .map(|_| one(self))
            .collect()
    }

    fn aggregate(&mut self) -> String {
        let function = self.pick("count;count;min;max;sum;avg;var;stddev_pop");
        let types: &[Type] = match function {
            "sum" | "avg" => &[Integer, Float, Decimal],
            "var" | "stddev_pop" => &[Integer, Float],
            _ => &[Integer, Decimal, Text, Date, Zoned],
        };
        let of = *types.choose(&mut self.rng).unwrap();
        let mut call = format!(
            "{function}({} {})",
            self.pick(";;distinct"),
            self.expr(of, 1)
        );
        if self.rng.random_bool(0.2) {
            call = format!("{call} filter (where {})", self.expr(Boolean, 1));
        }
        match function {
            // Stock's last digits are not exact, and not even its zeros.
            "var" | "stddev_pop" => format!("cast({call} + 1.0 / 3.0 as real)"),
            _ => call,
        }
    }

    fn join_condition(&mut self, left: &'static str, right: &'static str) -> String {
        let keys = self.pick("n;id;d;phrase;s k;n b;x;label k");
        let keys = keys
            .split(' ')
            .map(|key| format!("{left}.{key} = {right}.{key}"))
            .join(" and ");
        self.tables = vec![left, right];
        match self.rng.random_bool(0.4) {
            true => format!("{keys} and {}", self.expr(Boolean, 2)),
            false => keys,
        }
    }

    fn query(&mut self) -> String {
        let rows = self.pick("t;u;m;(select * from t union all select * from u)");
        let mut from = format!("{rows} l");
        let mut conditions = vec!["true".to_owned()];
        if self.rng.random_bool(0.3) {
            let (not, table, on) = (
                self.pick(";not"),
                self.pick("t;u"),
                self.join_condition("l", "e"),
            );
            conditions.push(format!("{not} exists (select 1 from {table} e where {on})"));
        }
        self.tables = vec!["l"];
        if self.rng.random_bool(0.5) {
            let (kind, table) = (self.pick("inner;left;right;full"), self.pick("t;u;m"));
            from = format!(
                "{from} {kind} join {table} r on {}",
                self.join_condition("l", "r")
            );
        }
        conditions.extend(self.several(0..2, |this| this.expr(Boolean, 3)));

        let is_grouped = self.rng.random_bool(0.5);
        let mut columns = self.several(usize::from(!is_grouped)..4, Self::any);
        columns = columns.into_iter().unique().collect();
        let mut tail = String::new();
        if is_grouped {
            if !columns.is_empty() {
                tail = match self.pick(";;rollup;cube") {
                    "" => format!(" group by {}", (1..=columns.len()).join(", ")),
                    sets => {
                        // DataFusion drops a constant key from the order, though some sets lack it.
                        let keys = self.pick("l.k l.label;l.s;l.x l.b l.dt").split(' ');
                        columns = keys.map(String::from).collect();
                        format!(" group by {sets} ({})", columns.join(", "))
                    }
                };
            }
            columns.extend(self.several(1..4, Self::aggregate));
        }
        if self.rng.random_bool(0.5) {
            let mut places = (0..columns.len()).collect_vec();
            places.shuffle(&mut self.rng);
            let mut key = |place| {
                format!(
                    "c{place} {}",
                    self.pick(";desc;nulls first;desc nulls last")
                )
            };
            tail += &format!(" order by {}", places.into_iter().map(&mut key).join(", "));
            tail += self.pick(";; limit 3; limit 40 offset 7");
        }
        let columns = columns
            .iter()
            .enumerate()
            .map(|(i, expr)| format!("{expr} as c{i}"))
            .join(", ");
        format!(
            "select {columns} from {from} where {}{tail}",
            conditions.join(" and ")
        )
    }
}

/// Queries without end, over the tables of [`Both`].
pub fn queries(rng: StdRng) -> impl Iterator<Item = String> {
    let tables = Vec::new();
    let mut generator = Generator { rng, tables };
    std::iter::repeat_with(move || generator.query())
}

pub fn seeds() -> Range<u64> {
    let seeds = std::env::var("RANDOM_QUERIES").unwrap_or("0..3".into());
    let (first, end): (u64, u64) = seeds
        .split("..")
        .map(|seed| seed.parse().unwrap())
        .collect_tuple()
        .unwrap();
    first..end
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn random_queries_equal_stock() {
    const QUERIES: usize = 8;
    let (mut compared, mut on_device) = (0, 0);
    for seed in seeds() {
        let mut rng = seeded(seed);
        let both = Both::new(seed, rng.random_range(3..500)).await;
        for option in [
            format!("execution.target_partitions = {}", rng.random_range(1..5)),
            format!(
                "execution.parquet.pushdown_filters = {}",
                rng.random_bool(0.3)
            ),
            format!(
                "optimizer.hash_join_single_partition_threshold = {}",
                seed % 2 * 1_000_000
            ),
        ] {
            both.set(&format!("set datafusion.{option}")).await;
        }
        if seed % 4 == 3 {
            run(&both.ours, TINY_BATCHES).await;
        }
        for sql in queries(rng).take(QUERIES) {
            if try_run(&both.stock, &sql).await.is_err() {
                continue;
            }
            let ran = both.same_rows(&sql).await;
            compared += 1;
            if super::host_operators(ran.plan.as_ref()).is_empty() {
                assert_on_device(&ran, &sql);
                on_device += 1;
            }
        }
    }
    println!("{compared} queries were compared, and {on_device} ran wholly on the device");
    assert!(on_device > seeds().count() * QUERIES / 2);
}
