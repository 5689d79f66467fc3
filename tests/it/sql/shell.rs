//! The `datafusion-cuda` binary. `DATAFUSION_CUDA_SHELL` names another copy of it to test.

use std::fs::File;
use std::process::Command;

use super::support::*;

pub fn binary() -> String {
    let named = std::env::var("DATAFUSION_CUDA_SHELL");
    named.unwrap_or_else(|_| env!("CARGO_BIN_EXE_datafusion-cuda").into())
}

/// The exit status, standard output and standard error of `shell`.
pub fn outcome(mut shell: Command, args: &[&str], input: &str) -> (i32, String, String) {
    let folder = Folder::new();
    folder.put("input", input);
    let input = File::open(folder.path("input")).unwrap();
    let output = shell.args(args).stdin(input).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    (output.status.code().unwrap(), out, err)
}

fn shell(args: &[&str], input: &str) -> (i32, String, String) {
    outcome(Command::new(binary()), args, input)
}

fn spark_output() -> Folder {
    let folder = Folder::new();
    folder.write("p=1/0.parquet", &batch([("a", integers(0..20_000))]));
    folder.put("_SUCCESS", "");
    folder.put("p=1/README.md", "notes");
    folder.put("p=1/.0.parquet.crc", "crc");
    folder
}

#[test]
fn commands_and_files_run_in_order() {
    let (table, scripts) = (spark_output(), Folder::new());
    scripts.put(
        "q.sql",
        "#!/usr/bin/env datafusion-cuda\n-- one; two\nselect max(a) m\nfrom t;\n",
    );
    let create = format!(
        "create external table t stored as parquet location '{}'",
        table.path("")
    );
    let script = scripts.path("q.sql");
    let args = [
        "-q",
        "--format",
        "csv",
        "-c",
        &create,
        "-f",
        &script,
        "-c",
        "select ';' s",
    ];
    assert_eq!(
        shell(&args, ""),
        (0, "m\n19999\ns\n;\n".into(), String::new())
    );
}

#[test]
fn piped_input_reads_files_by_name_and_is_never_cut_short() {
    let table = spark_output();
    let sql = format!("select a, p from '{}'", table.path(""));
    for (format, lines) in [("csv", 20_001), ("nd-json", 20_000)] {
        let (status, out, _) = shell(&["-q", "--maxrows", "5", "--format", format], &sql);
        assert_eq!((status, out.lines().count()), (0, lines));
    }
    table.put("other.csv", "x\n7\n");
    let sql = format!("select x from '{}';", table.path("other.csv"));
    assert_mentions(&shell(&[], &sql).1, &["| 7 |", "1 row(s) fetched"]);
}

#[test]
fn vortex_files_are_written_and_read_by_name_or_the_feature_is_named() {
    let folder = Folder::new();
    let file = folder.path("0.vortex");
    let sum = format!("select sum(value) as n from '{file}'");
    if !cfg!(feature = "vortex") {
        folder.put("0.vortex", "VTXF");
        return assert_mentions(&shell(&[], &sum).2, &["0.vortex", "`vortex` feature"]);
    }
    let copy = format!("copy (select * from range(100)) to '{file}'");
    let (status, out, err) = shell(&["-q", "--format", "csv", "-c", &copy, "-c", &sum], "");
    assert_eq!(
        (status, out.as_str()),
        (0, "count\n100\nn\n4950\n"),
        "{err}"
    );
}

#[test]
fn any_error_stops_with_status_1() {
    let folder = Folder::new();
    folder.put("q.sql", "select 1 / 0;\nselect 'reached';\n");
    folder.put("bad.parquet", "neither Parquet nor anything else");
    folder.put("0.vortex", "VTXF");
    folder.put("lake/metadata/v1.metadata.json", "{}");
    let from = |name| format!("select * from '{}'", folder.path(name));
    let failures: [(&[&str], &str, &str); 9] = [
        (
            &["-c", "select nothing", "-c", "select 'reached'"],
            "",
            "nothing",
        ),
        (&["-f", &folder.path("q.sql")], "", "zero"),
        (&["-f", &folder.path("absent.sql")], "", "absent.sql"),
        (&[], "select 1 / 0; select 'reached';", "zero"),
        (&["--format", "xml"], "", "xml"),
        (&[], &from("bad.parquet"), "bad.parquet"),
        (&[], &from("absent.parquet"), "absent.parquet"),
        (&[], &from("0.vortex"), "0.vortex"),
        (&[], &from("lake"), "Iceberg"),
    ];
    for (args, input, cause) in failures {
        let (status, out, err) = shell(args, input);
        assert_eq!((status, out.as_str()), (1, ""), "{args:?} {input}");
        assert_mentions(&err, &[cause]);
    }
    assert_eq!(shell(&["--help"], "").0, 0);
}

#[test]
fn without_a_gpu_auto_answers_and_force_fails() {
    let table = spark_output();
    let sum = format!("select sum(a) s from '{}';", table.path(""));
    let without_gpu = |sql: &str| {
        let mut shell = Command::new(binary());
        shell
            .env("CUDA_VISIBLE_DEVICES", "")
            .env_remove("LD_LIBRARY_PATH");
        outcome(shell, &["-q", "--format", "csv"], sql)
    };
    assert_eq!(
        without_gpu(&sum),
        (0, "s\n199990000\n".into(), String::new())
    );
    assert_mentions(
        &without_gpu(&format!("explain {sum}")).1,
        &["decode: host", "reason"],
    );
    let (status, _, err) = without_gpu(&format!("set gpu.mode = force; {sum}"));
    assert_eq!(status, 1);
    assert_mentions(&err, &["gpu.mode is force"]);
}

#[test]
#[cfg(target_os = "linux")]
fn force_decodes_on_the_device() {
    let table = spark_output();
    let sql = format!(
        "set gpu.mode = force; set gpu.verify = true; explain analyze select sum(a) from '{}'",
        table.path("")
    );
    let (status, out, err) = outcome(crate::gpu::command(binary()), &["-q"], &sql);
    assert_eq!((status, err.as_str()), (0, ""));
    assert_mentions(&out, &["decode=device 0", "pages_decoded_on_host=0"]);
}

#[cfg(target_os = "linux")]
#[test]
fn rounds_that_outlive_their_query_end_quietly() {
    let layout = super::support::paged(20_000, 5000).set_dictionary_enabled(false);
    let folder = Folder::of(&batch([("a", integers(0..800_000))]), layout);
    let first = format!(
        "select a from '{}' where a % 7 = 1 limit 1;",
        folder.path("")
    );
    let input = format!(
        "set gpu.mode = force; set gpu.cache_size = 0; set gpu.memory_limit = '4M';
         set datafusion.execution.target_partitions = 8; {}",
        first.repeat(5)
    );
    let (status, _, errors) = outcome(crate::gpu::command(binary()), &["-q"], &input);
    assert_eq!((status, errors.as_str()), (0, ""));
}
