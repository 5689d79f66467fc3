//! The files read and write by relative paths, so they run in a process of their own, in a folder
//! laid out like DataFusion's repository.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::sql::support::shared;

const CRATE: &str = "SQLLOGICTEST_CRATE";
const FOLDER: &str = "SQLLOGICTEST_FOLDER";

/// Inside that process, where the files are. Outside, runs the calling test there.
pub fn enter() -> Option<PathBuf> {
    let source = std::env::var_os(CRATE).map_or_else(crate_source, PathBuf::from);
    if let Some(folder) = std::env::var_os(FOLDER) {
        // The emulator is found from the folder that tests start in.
        crate::gpu::is_emulated();
        std::env::set_current_dir(folder).unwrap();
        return Some(source.join("test_files"));
    }
    let root = tempfile::tempdir().unwrap();
    for (from, to) in [
        (Some(source.join("data")), "datafusion/sqllogictest/data"),
        (shared("slt-data/testing/data/csv"), "testing/data/csv"),
        (shared("parquet-corpus"), "parquet-testing/data"),
    ] {
        let to = root.path().join(to);
        std::fs::create_dir_all(&to).unwrap();
        for file in from.iter().flat_map(|from| from.read_dir().unwrap()) {
            let file = file.unwrap();
            std::fs::copy(file.path(), to.join(file.file_name())).unwrap();
        }
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let status = Command::new(std::env::current_exe().unwrap())
        .args([&test, "--exact", "--include-ignored", "--nocapture"])
        .env(CRATE, source.canonicalize().unwrap())
        .env(FOLDER, root.path().join("datafusion/sqllogictest"))
        // DataFusion's planner recurses deeply in an unoptimised build.
        .env("RUST_MIN_STACK", (64 << 20).to_string())
        .status();
    assert!(status.unwrap().success());
    None
}

fn crate_source() -> PathBuf {
    let arguments = "metadata --format-version 1 --locked --filter-platform host-tuple";
    let output = Command::new(env!("CARGO"))
        .args(arguments.split(' '))
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let json = String::from_utf8(output.stdout).unwrap();
    let mut folders = json
        .split('"')
        .filter_map(|text| text.strip_suffix("/Cargo.toml"));
    let ours = folders.find(|folder| folder.contains("/datafusion-sqllogictest"));
    Path::new(ours.unwrap()).to_owned()
}
