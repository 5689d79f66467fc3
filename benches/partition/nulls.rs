//! The AND of many lists of masks. `nulls/…` starts with the masks and their table on the device;
//! the remark gives the time with making that table, and with a launch for each segment.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion_cuda::Device;
use datafusion_cuda::internals::{Bitmap, MaskSegment, MaskTable, Stream};
use itertools::{Itertools, iproduct};
use rand::prelude::*;

use crate::support::{Cases, median_ms, print_case};

const MOST_BYTES: usize = 1 << 30;

pub fn sweep(device: &Arc<Device>, wanted: &Cases) -> Result<()> {
    for (segments, masks, bits) in
        iproduct!([100, 1000, 10_000], [4, 16], [32, 128, 32_768, 4 << 20])
    {
        let name = format!("nulls/{segments}-segments-{masks}-masks-{bits}-bits");
        if !wanted.wants(&name) || segments * masks * bits / 8 > MOST_BYTES {
            continue;
        }
        let segments = device.run_blocking(|stream| generate(stream, segments, masks, bits))?;
        let with_table = crate::time(device, |stream| {
            MaskTable::try_new(stream, &segments)?.and().map(drop)
        });
        let [fused, looped] = [segments.len(), 1].map(|per_launch| {
            device.run_blocking(|stream| {
                let tables = segments
                    .chunks(per_launch)
                    .map(|some| MaskTable::try_new(stream, some));
                let tables: Vec<_> = tables.try_collect()?;
                let all = || {
                    tables
                        .iter()
                        .try_for_each(|table| stream.scope(|| table.and().map(drop)))
                };
                Ok(median_ms(|| all().expect("the case runs")))
            })
        });
        print_case(
            &name,
            fused?,
            format!(
                "with its table {with_table:.3}, a launch each {:.2}",
                looped?
            ),
        );
    }
    Ok(())
}

fn generate(
    stream: &Stream,
    segments: usize,
    masks: usize,
    bits: usize,
) -> Result<Vec<MaskSegment>> {
    let (bytes, seeds) = (bits / 8, &mut SmallRng::seed_from_u64(0));
    let words = crate::data::draw(seeds, segments * masks * bytes / 4, |rng| {
        !(1_u32 << rng.random_range(0..32))
    });
    let buffer = stream.alloc(size_of_val(&words[..]))?;
    stream.write(&buffer, &words)?;
    let mask = |index| Bitmap::new(buffer.slice(index * bytes..(index + 1) * bytes));
    let segment = |index| MaskSegment {
        masks: (index * masks..(index + 1) * masks).map(mask).collect(),
        len: bits,
    };
    Ok((0..segments).map(segment).collect())
}
