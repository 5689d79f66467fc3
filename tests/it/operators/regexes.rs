//! Random regular expressions and `LIKE` patterns, over every short string of a few letters.

use std::sync::Arc;

use arrow::array::StringArray;
use itertools::Itertools;
use rand::prelude::*;

use super::{Both, host_operators};
use crate::random::seeded;
use crate::sql::support::{assert_mentions, batch};

fn pattern(rng: &mut StdRng, depth: usize) -> String {
    let term = |rng: &mut StdRng| {
        let atom = match rng.random_range(0..10) {
            0..3 if depth > 0 => format!("({})", pattern(rng, depth - 1)),
            3 => return ["^", "$"].choose(rng).unwrap().to_string(),
            _ => ["a", "b", "é", ".", "[^a]", "\\n"]
                .choose(rng)
                .unwrap()
                .to_string(),
        };
        atom + ["", "", "", "*", "+", "?", "*?", "??", "{1,2}"]
            .choose(rng)
            .unwrap()
    };
    let branch = |rng: &mut StdRng| (0..rng.random_range(0..4)).map(|_| term(rng)).join("");
    (0..rng.random_range(1..3)).map(|_| branch(rng)).join("|")
}

/// Has the table `texts`.
async fn with_texts(letters: &[&str], longest: usize) -> Both {
    let of_length = |length| (0..length).map(|_| letters).multi_cartesian_product();
    let texts = (0..=longest).flat_map(of_length);
    let texts = StringArray::from_iter_values(texts.map(|text| text.iter().join("")).collect_vec());
    let (both, texts) = (Both::new(1, 3).await, batch([("s", Arc::new(texts))]));
    for ctx in [&both.ours, &both.stock] {
        ctx.register_batch("texts", texts.clone()).unwrap();
    }
    both
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn matches_and_groups_equal_the_regex_crates() {
    let (both, rng) = (with_texts(&["a", "b", "é", "\n"], 4).await, &mut seeded(7));
    let mut on_device = 0;
    for _ in 0..150 {
        // It always has two groups, so that the kernel is compiled once.
        let pattern = format!("(?:{})()()", pattern(rng, 2));
        let sql = format!(
            "select s, s ~ '{pattern}', regexp_replace(s, '{pattern}', '<\\1|\\2>') as first,
                    regexp_replace(s, '{pattern}', '\\2.\\1', 'g') as every from texts"
        );
        let ran = both.same_rows(&sql).await;
        on_device += usize::from(host_operators(ran.plan.as_ref()).is_empty());
    }
    assert!(on_device > 140, "{on_device}");
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn like_finds_its_parts_anywhere() {
    let (both, rng) = (with_texts(&["a", "é", "abcde%b"], 4).await, &mut seeded(8));
    let parts = ["%", "%", "%", "_", "a", "é", "ba", "abcde", "\\%"];
    for _ in 0..100 {
        let middle = (0..rng.random_range(1..6)).map(|_| parts.choose(rng).unwrap());
        let pattern = { middle }.join("");
        both.same_rows(&format!("select s, s like '{pattern}' from texts"))
            .await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn what_a_table_cannot_do_stays_on_the_host() {
    let both = with_texts(&["a", "b", " "], 3).await;
    for (expr, reason) in [
        ("s ~ 'a.{30}b$'", "too complex"),
        ("s ~ '\\ba+'", "boundaries"),
        ("s ~ s", "only literals"),
        ("regexp_replace(s, '^(a)|b.*$', '\\1')", "this form"),
    ] {
        let sql = format!("select {expr} from (select distinct s from texts)");
        assert_mentions(&both.same_rows(&sql).await.explain(), &[reason]);
    }
}
