#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    datafusion_cuda_fuzz::codecs::check(input);
});
