//! The decompression kernels, against the codecs' own crates and hand-made streams.

use std::io::Write;

use datafusion_cuda::internals::{Codec, Report, describe_fault};
use rand::prelude::*;

use crate::fuzz::codecs::{CODECS, inflate_on_host};
use crate::gpu::device;
use crate::random::seeded;

fn inflate(codec: Codec, pages: &[(Vec<u8>, usize)]) -> (Vec<Vec<u8>>, Option<Report>) {
    crate::fuzz::codecs::inflate(&device(), codec, pages)
}

/// Checks pairs of a stream and what it holds.
fn assert_inflates(codec: Codec, cases: &[(Vec<u8>, Vec<u8>)]) {
    let sized = |(stream, plain): &(Vec<u8>, Vec<u8>)| (stream.clone(), plain.len());
    let (outputs, report) = inflate(codec, &cases.iter().map(sized).collect::<Vec<_>>());
    assert_eq!(report, None, "{codec:?}");
    for (case, (output, (_, plain))) in outputs.iter().zip(cases).enumerate() {
        let differs = output.iter().zip(plain).position(|(a, b)| a != b);
        assert_eq!(differs, None, "{codec:?}, case {case}");
    }
}

fn fault_of(codec: Codec, stream: &[u8], len: usize) -> &'static str {
    let sound = (compress(codec, b"sound"), 5);
    let (outputs, report) = inflate(codec, &[sound, (stream.to_vec(), len)]);
    let report = report.unwrap_or_else(|| panic!("{codec:?} accepts {stream:?}"));
    assert_eq!((&outputs[0][..], report.item), (&b"sound"[..], 1));
    describe_fault(report.code)
}

pub fn compress(codec: Codec, plain: &[u8]) -> Vec<u8> {
    match codec {
        Codec::Snappy => snap::raw::Encoder::new().compress_vec(plain).unwrap(),
        Codec::Lz4Block => lz4_flex::block::compress(plain),
        Codec::Zstd => zstd::bulk::compress(plain, 1).unwrap(),
    }
}

fn noise(rng: &mut StdRng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill_bytes(&mut bytes);
    bytes
}

pub const KINDS: usize = 7;

/// Bytes like those of one kind of page.
pub fn sample(rng: &mut StdRng, kind: usize, len: usize) -> Vec<u8> {
    let words: Vec<Vec<u8>> = (0..60)
        .map(|i| (0..2 + i % 9).map(|_| rng.random_range(97..123)).collect())
        .collect();
    let mut bytes = Vec::new();
    while bytes.len() < len {
        let some = 1 << rng.random_range(0..15);
        match kind {
            0 => bytes.extend(words.choose(rng).unwrap()),
            1 => bytes.extend(rng.random_range(0..100_000u64).to_le_bytes()),
            2 => bytes.extend(noise(rng, len)),
            3 => bytes.extend(vec![rng.random::<u8>() | 0xfe; some]),
            4 => bytes.push(rng.random::<u8>() & rng.random::<u8>() & 0x3f),
            5 => {
                bytes.extend(noise(rng, some));
                let from = rng.random_range(0..bytes.len());
                bytes.extend_from_within(from..bytes.len().min(from + 300));
            }
            _ => {
                let kind = rng.random_range(0..KINDS - 1);
                bytes.extend(sample(rng, kind, some));
            }
        }
    }
    bytes.truncate(len);
    bytes
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
fn pages_of_every_kind_and_size_come_back() {
    let rng = &mut seeded(1);
    let mut pages = vec![vec![], vec![7], vec![0; 140_000], sample(rng, 6, 300_000)];
    for kind in 0..KINDS {
        let lens = [
            rng.random_range(2..300),
            8192,
            rng.random_range(66_000..90_000),
        ];
        pages.extend(lens.map(|len| sample(rng, kind, len)));
    }
    for codec in CODECS {
        let pair = |plain: &Vec<u8>| (compress(codec, plain), plain.clone());
        let mut cases: Vec<_> = pages.iter().map(pair).collect();
        cases.push((vec![], vec![]));
        assert_inflates(codec, &cases);
    }
}

/// Snappy that no usual writer makes: every form of length and offset, at any distance.
fn unusual_snappy(rng: &mut StdRng, len: usize, longest_literal: u32) -> (Vec<u8>, Vec<u8>) {
    let (mut body, mut plain) = (Vec::new(), Vec::<u8>::new());
    while plain.len() < len {
        if plain.is_empty() || rng.random_bool(0.3) {
            let last = rng.random_range(0..longest_literal) >> rng.random_range(0..16);
            let bytes = rng.random_range(1 + last.max(1).ilog2() as usize / 8..=4);
            body.push((59 + bytes as u8) << 2);
            body.extend(&last.to_le_bytes()[..bytes]);
            let literal = noise(rng, last as usize + 1);
            body.extend(&literal);
            plain.extend(literal);
        } else {
            let offset = 1 + (rng.random_range(0..plain.len()) >> rng.random_range(0..12));
            let count = rng.random_range(1..=64) >> rng.random_range(0..7) | 1;
            let is_wide = offset > 0xffff || rng.random();
            body.push((count.min(64) - 1) << 2 | 2 | u8::from(is_wide));
            body.extend(&offset.to_le_bytes()[..if is_wide { 4 } else { 2 }]);
            (0..count.min(64)).for_each(|_| plain.push(plain[plain.len() - offset]));
        }
    }
    let stated = (0..5).map(|i| (plain.len() >> (7 * i)) as u8 & 127 | u8::from(i < 4) << 7);
    (stated.chain(body).collect(), plain)
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
fn snappy_matches_may_reach_anywhere() {
    let rng = &mut seeded(2);
    let cases = [(20_000, 1), (140_000, 100), (200_000, 40_000)]
        .map(|(len, longest_literal)| unusual_snappy(rng, len, longest_literal));
    for (stream, plain) in &cases {
        assert!(inflate_on_host(Codec::Snappy, stream, plain.len()).as_ref() == Some(plain));
    }
    assert_inflates(Codec::Snappy, &cases);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
fn lz4_lengths_may_span_windows() {
    let mut plain = noise(&mut seeded(3), 1_200_000);
    plain.extend([255; 70_000]);
    plain.extend(b"and a literal to end on");
    let stream = compress(Codec::Lz4Block, &plain);
    assert_inflates(Codec::Lz4Block, &[(stream, plain)]);
    assert!(fault_of(Codec::Lz4Block, &[255; 50_000], 60_000).contains("cut off"));
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
fn zstd_of_every_level_comes_back() {
    let rng = &mut seeded(6);
    let mut cases = Vec::new();
    for (level, kind) in [-5, 2, 3, 5, 7, 9, 12, 16, 19, 22].into_iter().zip(0..) {
        for (kind, len) in [(kind % KINDS, 30_000), (6, 20_000), (kind % 2, 40 << kind)] {
            let plain = sample(rng, kind, len);
            cases.push((zstd::bulk::compress(&plain, level).unwrap(), plain));
        }
    }
    assert_inflates(Codec::Zstd, &cases);
}

/// Flushing makes small blocks, which reuse the tables and offsets of those before them.
#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
fn zstd_may_be_streamed_in_several_frames() {
    let rng = &mut seeded(7);
    let cases = [(0, 1), (0, 9), (1, 19), (4, 3), (3, 3), (6, 7)].map(|(kind, level)| {
        let (mut stream, plain) = (Vec::new(), sample(rng, kind, 40_000));
        for (frame, has_checksum) in plain.chunks(25_000).zip([true, false]) {
            let mut encoder = zstd::Encoder::new(&mut stream, level).unwrap();
            encoder.include_checksum(has_checksum).unwrap();
            encoder.window_log(27).unwrap();
            for block in frame.chunks(rng.random_range(300..3_000)) {
                encoder.write_all(block).unwrap();
                encoder.flush().unwrap();
            }
            encoder.finish().unwrap();
            stream.extend([0x53, 0x2a, 0x4d, 0x18, 2, 0, 0, 0, b'h', b'i']);
            stream.extend(compress(Codec::Zstd, &[]));
        }
        (stream, plain)
    });
    assert_inflates(Codec::Zstd, &cases);
}

/// A frame of compressed blocks, with a window of 1 MiB.
fn zstd_frame(blocks: &[&[u8]]) -> Vec<u8> {
    let mut frame = vec![0x28, 0xb5, 0x2f, 0xfd, 0, 10 << 3];
    for (index, block) in blocks.iter().enumerate() {
        let header = block.len() << 3 | 2 << 1 | usize::from(index + 1 == blocks.len());
        frame.extend(&header.to_le_bytes()[..3]);
        frame.extend(*block);
    }
    frame
}

/// Modes that give each of a sequence's three codes a single value, which follows.
const SINGLE_CODES: u8 = 0b0101_0100;
const REUSED_CODES: u8 = 0b1111_1100;

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
fn zstd_corners_that_writers_avoid_come_back() {
    let start: &[u8] = &[
        &[12 << 3][..],
        b"abcdefghijkl",
        &[1, SINGLE_CODES, 12, 3, 1, 0b1110],
    ]
    .concat();
    let frames = [
        // Repeated literals, and then the tables of the block before.
        zstd_frame(&[start, &[30 << 3 | 1, b'x', 2, REUSED_CODES, 0b111_0010]]),
        // Inherited offsets: the first less one, twice, and then the third in turn.
        zstd_frame(&[start, &[0, 2, SINGLE_CODES, 0, 1, 2, 0b111]]),
        zstd_frame(&[start, &[0, 0], &[0, 4, SINGLE_CODES, 0, 1, 2, 0b1_0000]]),
        // As many sequences as a block holds, and then one match as long as a block.
        zstd_frame(&[start, &[0, 255, 0xaa, 0x2b, SINGLE_CODES, 0, 0, 0, 1]]),
        zstd_frame(&[start, &[0, 1, SINGLE_CODES, 0, 0, 52, 0xfd, 0xff, 1]]),
        // Five literals in one stream under plain weights, and then three under the same tree.
        zstd_frame(&[
            &[0x52, 0, 1, 129, 0x21, 0b0100_1011, 1, 0],
            &[0x33, 0x40, 0, 0b11_0100, 0],
        ]),
    ];
    let cases = frames.map(|frame| {
        let plain = zstd::decode_all(&frame[..]).unwrap_or_else(|e| panic!("{frame:?}: {e}"));
        (frame, plain)
    });
    assert_inflates(Codec::Zstd, &cases);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
fn zstd_faults_say_which_part_is_wrong() {
    let with_dictionary = vec![0x28, 0xb5, 0x2f, 0xfd, 1, 0, 7, 1, 0, 0];
    for (frame, part) in [
        (b"not Zstandard".to_vec(), "header"),
        (with_dictionary, "dictionary"),
        (zstd_frame(&[&[0, 1, REUSED_CODES, 1]]), "header"),
        (
            zstd_frame(&[&[0x32, 0xc0, 0, 129, 0x21, 0xff, 0]]),
            "literals",
        ),
        (zstd_frame(&[&[0, 1, SINGLE_CODES, 1, 0, 0, 1]]), "matches"),
        (
            zstd_frame(&[&[0, 1, SINGLE_CODES, 0, 0, 0, 1]]),
            "before its start",
        ),
    ] {
        assert!(fault_of(Codec::Zstd, &frame, 3).contains(part), "{frame:?}");
    }
}

/// The blocks of a large page wait for one another. Above 4 MiB they leave references instead.
#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
fn large_pages_come_back() {
    let rng = &mut seeded(8);
    let mut plain = sample(rng, 6, 20_000);
    while plain.len() < 4 << 20 {
        let from = plain.len() - rng.random_range(10_000..plain.len().min(60_000));
        plain.extend_from_within(from..from + rng.random_range(0..10_000));
        plain.extend(noise(rng, 3));
    }
    let cases =
        [&plain[..500_000], &plain].map(|plain| (compress(Codec::Zstd, plain), plain.into()));
    assert_inflates(Codec::Zstd, &cases);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
fn a_page_that_lies_about_its_size_is_reported() {
    let plain = sample(&mut seeded(4), 0, 10_000);
    for codec in CODECS {
        let stream = compress(codec, &plain);
        for len in [0, 9_999, 10_001] {
            assert!(fault_of(codec, &stream, len).contains("stated size"));
        }
        assert!(fault_of(codec, &[], 1).contains("stated size"));
        assert!(fault_of(codec, &stream[..stream.len() - 1], 10_000).contains("cut off"));
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
fn a_match_before_the_start_is_reported() {
    for offset in [0, 2] {
        let snappy = [5, 0, b'a', 1, offset];
        assert!(fault_of(Codec::Snappy, &snappy, 5).contains("before its start"));
        let lz4 = [0x10, b'a', offset, 0, 0x10, b'b'];
        assert!(fault_of(Codec::Lz4Block, &lz4, 6).contains("before its start"));
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
fn damage_stays_within_its_page() {
    let rng = &mut seeded(5);
    for codec in CODECS {
        let mut pages = Vec::new();
        for case in 0..20 * KINDS {
            let len = rng.random_range(20..if case % 5 == 0 { 30_000 } else { 2_000 });
            let mut stream = compress(codec, &sample(rng, case % KINDS, len));
            for _ in 0..rng.random_range(1..4) {
                // Headers and tables are near the start.
                let at = rng.random_range(0..stream.len()) >> rng.random_range(0..6);
                stream[at] ^= [1 << rng.random_range(0..8), rng.random()][case % 2];
            }
            pages.push((stream, len));
        }
        let plain = sample(rng, 0, 9_000);
        pages.push((compress(codec, &plain), plain.len()));
        let (outputs, report) = inflate(codec, &pages);
        assert!(report.is_some_and(|report| (report.item as usize) < pages.len() - 1));
        // Many stay valid, and the last always does.
        for (page, ((stream, len), output)) in pages.iter().zip(outputs).enumerate() {
            if inflate_on_host(codec, stream, *len).is_some_and(|plain| plain != output) {
                // libzstd lets a Huffman stream end at the wrong bit, which the format forbids.
                assert!(
                    fault_of(codec, stream, *len).contains("literals"),
                    "page {page}"
                );
            }
        }
    }
}
