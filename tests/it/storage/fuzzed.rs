//! The fuzz targets, over seeds and seeded changes to them. With `FUZZ_CORPUS` set, the seeds are
//! also written to that folder, for the fuzzer to start from.

use rand::prelude::*;

use super::*;
use crate::codecs::{KINDS as SAMPLE_KINDS, compress, sample};
use crate::decoding::random_tables::random_properties;
use crate::fuzz::{codecs, files};
use crate::random::{self, Shape};

fn run_target(name: &str, target: fn(&[u8]) -> bool, seeds: Vec<Vec<u8>>) {
    crate::gpu::is_emulated();
    let (rng, mut refused) = (&mut random::seeded(1), 0);
    for (index, seed) in seeds.iter().enumerate() {
        if let Some(corpus) = std::env::var_os("FUZZ_CORPUS") {
            let folder = std::path::Path::new(&corpus).join(name);
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join(index.to_string()), seed).unwrap();
        }
        assert!(target(seed), "{name}, seed {index}");
        for _ in 0..4 {
            let mut input = seed.clone();
            for _ in 0..rng.random_range(1..5) {
                *input.choose_mut(rng).unwrap() = rng.random();
            }
            refused += usize::from(!target(&input));
        }
    }
    assert!(refused > seeds.len() / 2, "{name}: only {refused}");
}

fn tables() -> impl Iterator<Item = (RecordBatch, StdRng)> {
    (0..30).map(|seed| {
        let mut rng = random::seeded(seed);
        let fields = [random::field(&mut rng, "c", seed as usize % 3)];
        let shape = Shape {
            distinct: rng.random_bool(0.3).then_some(5),
            longest_string: 14,
            ..Shape::default()
        };
        (random::batch(&mut rng, &fields, 100, shape), rng)
    })
}

fn parquet_files() -> impl Iterator<Item = Vec<u8>> {
    tables().map(|(rows, mut rng)| encode(&rows, random_properties(&mut rng, &rows.schema())))
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
fn codecs() {
    let rng = &mut random::seeded(0);
    let cases = itertools::iproduct!(codecs::CODECS.into_iter().zip(0..), 0..SAMPLE_KINDS);
    let seeds = cases.map(|((codec, number), kind)| {
        let plain = sample(rng, kind, [300, 3000, 20_000][kind % 3]);
        let len = (plain.len() as u32).to_le_bytes();
        [&[number], &len[..3], &compress(codec, &plain)].concat()
    });
    run_target("codecs", codecs::check, seeds.collect());
}

#[test]
fn parquet_footer() {
    let footers = parquet_files().map(|file| {
        let (rest, tail) = file.split_last_chunk::<8>().unwrap();
        let len = u32::from_le_bytes(*tail.first_chunk().unwrap());
        rest[rest.len() - len as usize..].to_vec()
    });
    run_target("parquet_footer", files::parquet_footer, footers.collect());
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
fn parquet() {
    run_target("parquet", files::parquet, parquet_files().collect());
}

#[cfg(feature = "vortex")]
#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
fn vortex() {
    let shaped = crate::vortex::encodings::shaped_table(1100);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let seeds = (0..shaped.num_columns()).step_by(3).map(|column| {
        let rows = shaped.project(&[column]).unwrap();
        runtime.block_on(crate::vortex::Writer::Default.write(&rows))
    });
    run_target("vortex", files::vortex, seeds.collect());
}
