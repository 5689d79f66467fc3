//! The kernel sources as a whole.

use std::path::Path;

use datafusion_cuda::internals::{MODULES, Nvrtc};

#[test]
fn every_kernel_file_is_a_listed_module() {
    let files = glob::glob("src/**/*.cu").unwrap().map(Result::unwrap);
    let files = files.filter(|it| cfg!(feature = "vortex") || !it.starts_with("src/format/vortex"));
    let mut files: Vec<_> = files
        .map(|path| path.file_name().unwrap().to_owned())
        .collect();
    let mut listed: Vec<_> = MODULES.iter().map(|module| module.source.name).collect();
    files.sort();
    listed.sort();
    assert_eq!(files, listed);
}

/// With `KERNEL_FOLDER` set, it leaves each module's sources and cubins there, for NVIDIA's tools.
#[tokio::test]
#[ignore = "needs the real NVRTC, and a process without the emulator"]
async fn nvrtc_compiles_every_module_for_turing_and_hopper() {
    let modules = [MODULES, &crate::operators::sample_modules().await].concat();
    for architecture in [75, 90] {
        let nvrtc = Nvrtc::find(13, architecture).expect("NVRTC is installed");
        for module in &modules {
            let cubin = module
                .compile(&nvrtc, architecture)
                .unwrap_or_else(|e| panic!("{e}"));
            assert!(cubin.starts_with(b"\x7fELF"));
            let Some(folder) = std::env::var_os("KERNEL_FOLDER") else {
                continue;
            };
            let write = |name: &str, bytes: &[u8]| {
                std::fs::create_dir_all(&folder).unwrap();
                std::fs::write(Path::new(&folder).join(name), bytes).unwrap();
            };
            write(
                &format!("{}.sm_{architecture}.cubin", module.source.name),
                &cubin,
            );
            for file in module.all_headers().iter().chain([&module.source]) {
                write(file.name, file.text.as_bytes());
            }
        }
    }
}
