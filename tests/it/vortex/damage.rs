//! Damaged files give errors or rows, and never a stray access or a hang.

use std::sync::Arc;

use arrow::array::{Array, StringViewArray};
use rand::prelude::*;

use super::encodings::shaped_table;
use super::*;
use crate::random::{self, Shape};
use crate::sql::support::{assert_mentions, batch, integers};

async fn try_decode(file: Vec<u8>) -> Result<RecordBatch> {
    let (batch, _) = on_device(&[select_all(file).await?], 1 << 24).await?;
    Ok(batch)
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn mutated_segments_give_errors_or_valid_arrays() {
    let rng = &mut random::seeded(6);
    let shaped = shaped_table(1100);
    let mut tables: Vec<_> = (1..shaped.num_columns())
        .step_by(3)
        .map(|index| shaped.project(&[index]).unwrap())
        .collect();
    let item = arrow::datatypes::Field::new_list_field(arrow::datatypes::DataType::Utf8, true);
    let lists = arrow::datatypes::Field::new_list("lists", item, true);
    tables.push(random::batch(rng, &[lists], 300, Shape::default()));

    let (mut errors, mut named_segments) = (0, 0);
    for table in tables {
        let file = Writer::Default.write(&table).await;
        let expected = on_host(&select_all(file.clone()).await.unwrap())
            .await
            .unwrap();
        let segments = footer(&file).segment_map().clone();
        for round in 0..16 {
            // Half go to the tree of encodings at a segment's end.
            let mut bytes = segments[rng.random_range(0..segments.len() - 1)].byte_range();
            if round % 2 == 0 {
                bytes.start = bytes.start.max(bytes.end.saturating_sub(250));
            }
            let mut damaged = file.clone();
            for _ in 0..rng.random_range(1..4) {
                damaged[rng.random_range(bytes.clone()) as usize] ^= rng.random_range(1..=255u8);
            }
            match try_decode(damaged).await {
                Ok(batch) => batch.column(0).to_data().validate_full().unwrap(),
                Err(error) => {
                    assert_mentions(&error.to_string(), &["t.vortex"]);
                    named_segments += usize::from(error.to_string().contains("', segment "));
                    errors += 1;
                }
            }
        }
        assert_same(&try_decode(file).await.unwrap(), &expected, "afterwards");
    }
    assert!(
        errors > 80 && named_segments > 60,
        "{errors}, {named_segments}"
    );
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn mutated_footers_give_errors_that_name_the_file() {
    let rng = &mut random::seeded(7);
    let table = shaped_table(600).project(&[4, 16, 76, 82]).unwrap();
    let file = Writer::Chunks(256).write(&table).await;
    let data_end = footer(&file).segment_map().last().unwrap().byte_range().end as usize;
    let mut errors = 0;
    for _ in 0..200 {
        let mut damaged = file.clone();
        damaged[rng.random_range(data_end..file.len())] ^= rng.random_range(1..=255u8);
        if let Err(error) = try_decode(damaged).await {
            assert_mentions(&error.to_string(), &["t.vortex"]);
            errors += 1;
        }
    }
    assert!(errors > 40, "only {errors} errors");
}

/// `file` with each `from` overwritten by `to`.
fn replace(mut file: Vec<u8>, from: &[u8], to: &[u8]) -> Vec<u8> {
    let places: Vec<_> = (0..file.len())
        .filter(|at| file[*at..].starts_with(from))
        .collect();
    assert!(!places.is_empty());
    for at in places {
        file[at..][..to.len()].copy_from_slice(to);
    }
    file
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn text_that_is_not_utf8_is_an_error_on_both_sides() {
    // Only the first and the last are also in the statistics.
    let texts = (0..2000).map(|row| {
        format!(
            "{row:04} {}",
            if row % 1999 == 0 { "" } else { "zzz zzz zzz" }
        )
    });
    let texts = Arc::new(StringViewArray::from_iter_values(texts));
    let table = RecordBatch::try_from_iter([("text", texts as _)]).unwrap();
    for writer in [Writer::Default, Writer::Verbatim] {
        let file = replace(writer.write(&table).await, b"zzz", b"z\xc3z");
        let error = try_decode(file.clone()).await.unwrap_err().to_string();
        assert_mentions(&error, &["t.vortex", "Column 'text', segment", "UTF-8"]);
        let error = on_host(&select_all(file).await.unwrap()).await.unwrap_err();
        assert_mentions(&error.to_string().to_lowercase(), &["t.vortex", "utf"]);
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn an_unknown_encoding_is_named() {
    let table = shaped_table(2000).project(&[9]).unwrap();
    let file = replace(
        Writer::Default.write(&table).await,
        b"fastlanes.bitpacked",
        b"slowlanes",
    );
    let error = try_decode(file).await.unwrap_err().to_string();
    assert_mentions(&error, &["t.vortex", "slowlanes.bitpacked"]);
}

#[tokio::test]
async fn a_footer_past_the_limits_is_refused() {
    const ROWS: usize = 70_001;
    let table = batch([("a", integers(vec![7; ROWS]))]);
    let file = Writer::Default.write(&table).await;
    let [rows, claim] = [ROWS as u64, 1 << 40].map(u64::to_le_bytes);
    let error = select_all(replace(file, &rows, &claim))
        .await
        .err()
        .unwrap();
    assert_mentions(&error.to_string(), &["t.vortex", "rows, and the limit is"]);
}

#[cfg(unix)]
#[tokio::test]
async fn a_footer_past_the_limit_is_refused() {
    use std::os::unix::fs::FileExt;

    use crate::sql::support::{Folder, Side, error, run};

    let (folder, ctx) = (Folder::new(), Side::Host.session());
    let bytes = Writer::Default.write(&batch([("a", integers(0..9))])).await;
    folder.put("t.vortex", &bytes);
    let path = folder.path("t.vortex");
    let create = format!("create external table t stored as vortex location '{path}'");
    run(&ctx, &create).await;
    // The copy's end says that the footer starts in the original, before a hole.
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(&bytes, 300 << 20).unwrap();
    let error = error(&ctx, "select sum(a) from t").await;
    assert_mentions(&error, &["t.vortex", "footer", "the limit is"]);
}
