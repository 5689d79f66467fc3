#![no_main]

use datafusion_cuda_fuzz::files;

libfuzzer_sys::fuzz_target!(init: files::allow_caught_panics(), |input: &[u8]| {
    files::vortex(input);
});
