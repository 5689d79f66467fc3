//! DataFusion's own sqllogictest files: every record that passes in `gpu.mode = off` must pass in
//! `force`. [`Mark`] lists what is let pass besides.
//!
//! | variable | effect |
//! | --- | --- |
//! | `SQLLOGICTEST_FILES` | Globs, between commas, that narrow down the ignored test's files |
//! | `SQLLOGICTEST_CRATE` | The folder of datafusion-sqllogictest's source, where there is no cargo |

mod file;
mod folder;
mod latitude;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::thread::available_parallelism;

use futures::{StreamExt, stream};
use itertools::Itertools;

use self::file::Mark;

#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_quick_share_of_files_passes() {
    let files = "negative_zero.slt,null_aware_anti_join.slt,topk.slt,limit.slt,dictionary.slt,parquet_nested_schema_pruning.slt,encrypted_parquet.slt";
    run(files).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "compiles thousands of kernels"]
async fn every_file_passes() {
    run(&std::env::var("SQLLOGICTEST_FILES").unwrap_or("**/*.slt".into())).await;
}

async fn run(globs: &str) {
    let Some(root) = folder::enter() else { return };
    let find = |pattern| glob::glob(root.join(pattern).to_str().unwrap()).unwrap();
    let mut files: Vec<PathBuf> = globs.split(',').flat_map(find).try_collect().unwrap();
    files.sort_by_key(|path| std::cmp::Reverse(path.metadata().unwrap().len()));

    let start = |path: PathBuf| {
        let name = path.strip_prefix(&root).unwrap().to_owned();
        tokio::spawn(async move { (file::compare(&path, &name).await, name) })
    };
    let parallelism = available_parallelism().unwrap().get();
    let mut outcomes = stream::iter(files).map(start).buffer_unordered(parallelism);
    let (mut all, mut count) = (Vec::new(), 0);
    while let Some(outcome) = outcomes.next().await {
        match outcome.unwrap() {
            (Ok(marks), name) => {
                println!("{}: {:?}", name.display(), tally(&marks));
                all.extend(marks);
                count += 1;
            }
            (Err(reason), name) => println!("{}: not run, since {reason}", name.display()),
        }
    }
    println!("In {count} files: {:?}", tally(&all));
    assert!(all.contains(&Mark::UsedDevice) && !all.contains(&Mark::Fault));
}

fn tally(marks: &[Mark]) -> BTreeMap<&Mark, usize> {
    marks.iter().counts().into_iter().collect()
}
