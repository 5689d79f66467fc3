//! The decompression kernels stay within a page's room, and agree with the codecs' own crates.

use std::sync::Arc;

use datafusion_cuda::Device;
use datafusion_cuda::internals::{Codec, Compressed, Report, decompress};

/// Those that the device decodes.
pub const CODECS: [Codec; 3] = [Codec::Snappy, Codec::Lz4Block, Codec::Zstd];
const GUARD: [u8; 16] = [0xa5; 16];

/// A byte for the codec, three for the page's stated size, and then the page.
pub fn check(input: &[u8]) -> bool {
    let Some((&[codec, low, middle, high], stream)) = input.split_first_chunk() else {
        return false;
    };
    let codec = CODECS[usize::from(codec) % CODECS.len()];
    // Enough for two of Zstandard's blocks.
    let len = u32::from_le_bytes([low, middle, high % 4, 0]).max(1) as usize;
    let device = Device::get_blocking(0).unwrap();
    let (outputs, report) = inflate(&device, codec, &[(stream.to_vec(), len)]);
    // The crates pass some damage that the kernels refuse, and the other way round.
    if let (None, Some(plain)) = (&report, inflate_on_host(codec, stream, len)) {
        assert!(outputs[0] == plain, "{codec:?} gives other bytes");
    }
    report.is_none()
}

/// Decompresses pages, given with their stated sizes, in one call. Inputs are at odd addresses, and
/// nothing between the outputs may change.
pub fn inflate(
    device: &Arc<Device>,
    codec: Codec,
    pages: &[(Vec<u8>, usize)],
) -> (Vec<Vec<u8>>, Option<Report>) {
    let (mut input, mut output, mut places) = (Vec::new(), GUARD.to_vec(), Vec::new());
    for (bytes, len) in pages {
        input.push(0xff);
        places.push((input.len(), output.len()));
        input.extend(bytes);
        output.resize(output.len() + len.next_multiple_of(16), 0x5a);
        output.extend(GUARD);
    }
    let job = device.run_blocking(|stream| {
        let (from, to) = (stream.table(&input)?, stream.alloc(output.len())?);
        stream.write(&to, &output)?;
        let error = stream.alloc_zeroed(8)?;
        let table: Vec<_> = (0..)
            .zip(pages.iter().zip(&places))
            .map(|(item, ((bytes, len), &(input, output)))| Compressed {
                input: from.offset(input),
                output: stream.ptr::<u8>(&to).offset(output),
                input_len: bytes.len() as u32,
                output_len: *len as u32,
                item,
            })
            .collect();
        // SAFETY: the stream holds the three buffers, in which the pages are laid out above.
        unsafe { decompress(stream, codec, &table, stream.ptr(&error)) }?;
        Ok((stream.read::<u8>(&to)?, stream.read::<u64>(&error)?[0]))
    });
    let (output, error) = job.unwrap();
    let outputs = pages.iter().zip(places).map(|((_, len), (_, at))| {
        assert_eq!(output[at - 16..][..16], GUARD);
        assert_eq!(output[at + len.next_multiple_of(16)..][..16], GUARD);
        output[at..at + len].to_vec()
    });
    (outputs.collect(), Report::from_word(error))
}

/// `stream` by its codec's crate, if that comes to `len` bytes.
pub fn inflate_on_host(codec: Codec, stream: &[u8], len: usize) -> Option<Vec<u8>> {
    let mut plain = vec![0; len];
    let written = match codec {
        Codec::Snappy => snap::raw::Decoder::new()
            .decompress(stream, &mut plain)
            .ok(),
        Codec::Lz4Block => lz4_flex::block::decompress_into(stream, &mut plain).ok(),
        Codec::Zstd => zstd::bulk::decompress_to_buffer(stream, &mut plain).ok(),
    };
    (written == Some(len)).then_some(plain)
}
