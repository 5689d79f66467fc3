//! Holds the manual against the product. Its samples of Rust are doctests.

use std::path::PathBuf;

use datafusion::physical_plan::metrics::MetricValue;
use datafusion_cuda::WithGpu;
use itertools::Itertools;

use super::support::*;

fn files(pattern: &str) -> impl Iterator<Item = (PathBuf, String)> {
    let paths = glob::glob(pattern).unwrap().map(Result::unwrap);
    paths.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap()))
}

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    files("*.md").chain(files("docs/*.md"))
}

/// Each part of `text` from an `opening` to the next `closing`.
fn between<'a>(text: &'a str, opening: &'a str, closing: &'a str) -> impl Iterator<Item = &'a str> {
    let rests = text.split(opening).skip(1);
    rests.filter_map(move |rest| Some(rest.split_once(closing)?.0))
}

/// The first two cells of each row of the table under `heading` in docs/options.md.
fn documented(heading: &str) -> Vec<(String, String)> {
    let page = include_str!("../../../docs/options.md");
    let section = page
        .split("\n## ")
        .find(|s| s.starts_with(heading))
        .unwrap();
    let rows = section.lines().filter(|line| line.starts_with("| `"));
    let cells = rows.map(|row| {
        let cells = row
            .split('|')
            .skip(1)
            .map(|cell| cell.trim().replace('`', ""));
        { cells }.next_tuple().unwrap()
    });
    cells.sorted().collect()
}

#[tokio::test]
async fn every_option_and_scan_metric_is_listed() {
    let ctx = stock().with_gpu().unwrap();
    let sql = "select name, value from information_schema.df_settings \
               where name like 'gpu.%' and description <> '' order by name";
    let options = documented("Options").into_iter();
    let options = options.map(|(name, default)| format!("{name},{default}"));
    assert_eq!(run(&ctx, sql).await.rows(), options.collect_vec());

    let folder = Folder::of(&batch([("a", integers(0..10))]), defaults());
    let ctx = Side::Host.table(&folder).await;
    let metrics = run(&ctx, "select a from t").await.scans()[0]
        .metrics()
        .unwrap();
    let ours = metrics.iter().map(|metric| metric.value());
    let ours = ours.filter(|v| matches!(v, MetricValue::Count { .. }));
    let names = ours
        .map(|value| value.name())
        .sorted()
        .dedup()
        .collect_vec();
    assert_eq!(
        documented("Metrics")
            .iter()
            .map(|(name, _)| name)
            .collect_vec(),
        names
    );
    assert_mentions(
        &answer(&ctx, "explain analyze select a from t").await,
        &names,
    );
}

#[test]
fn every_operator_and_its_metrics_are_named() {
    let (manual, mut count) = (pages().map(|(_, text)| text).join("\n"), 0);
    for (path, source) in files("src/exec/**/*.rs") {
        let nodes = between(&source, "\"Gpu", "\"").filter(|it| it.ends_with("Exec"));
        let metrics = ["counter(\"", "_time(\""].map(|call| between(&source, call, "\""));
        for name in nodes.chain(metrics.into_iter().flatten()) {
            let is_named = manual.contains(&format!("{name}`"));
            assert!(is_named, "{name} of {path:?} is not in the manual");
            count += 1;
        }
    }
    assert!(count > 12);
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase();
        (words.replace(' ', "-")).replace(|it: char| !it.is_alphanumeric() && it != '-', "")
    };
    for (page, text) in pages() {
        for link in between(&text, "](", ")").filter(|link| !link.contains("://")) {
            let (path, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = match path {
                "" => page.clone(),
                _ => page.with_file_name(path),
            };
            let has_heading = || {
                let text = std::fs::read_to_string(&target).unwrap();
                let mut headings = text.lines().filter(|line| line.starts_with('#'));
                headings.any(|it| anchor(it) == heading)
            };
            let is_there = target.exists() && (heading.is_empty() || has_heading());
            assert!(is_there, "{link} in {page:?}");
        }
    }
}

#[cfg(all(feature = "cli", unix))]
#[test]
fn the_samples_for_the_shell_run() {
    use std::process::Command;

    use datafusion::sql::parser::DFParser;

    let folder = Folder::new();
    let trips = batch([("fare", integers(0..100)), ("city", integers([7; 100]))]);
    folder.write("trips/0.parquet", &trips);
    folder.write("trips.parquet", &trips);
    let setup = "create external table trips stored as parquet location 'trips/';";
    folder.put("setup.sql", setup);
    let binary = std::fs::canonicalize(super::shell::binary()).unwrap();
    std::os::unix::fs::symlink(binary, folder.path("datafusion-cuda")).unwrap();
    let run = |script: &str, input: &str| {
        if (script.contains("vortex") || input.contains("vortex")) && !cfg!(feature = "vortex") {
            return;
        }
        let mut bash = Command::new("bash");
        bash.current_dir(folder.path(""));
        let (status, _, errors) =
            super::shell::outcome(bash, &["-c", &format!("PATH=.; {script}")], input);
        assert_eq!(status, 0, "{script} {input}: {errors}");
    };
    for (_, text) in pages() {
        for sql in between(&text, "```sql\n", "```") {
            match sql.contains("://") {
                // It would ask a cloud.
                true => assert!(DFParser::parse_sql(sql).is_ok(), "{sql}"),
                false => run("datafusion-cuda", sql),
            }
        }
    }
    for script in between(include_str!("../../../docs/shell.md"), "```sh\n", "```") {
        script.lines().for_each(|line| run(line, ""));
    }
}
