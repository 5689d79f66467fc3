//! The device that tests run on: the GPU where there is one, and the emulator otherwise.

use std::path::Path;
use std::process::Command;
use std::sync::{Arc, LazyLock};

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use datafusion_cuda::{Device, DeviceBatch};
use futures::TryStreamExt;

const EMULATOR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/emulator/run");
/// With this variable set, the emulator is used even beside a GPU.
pub const ALWAYS_EMULATE: &str = "ALWAYS_EMULATE";

static IS_EMULATED: LazyLock<bool> = LazyLock::new(|| {
    let has_gpu = Path::new("/dev/nvidiactl").exists() || Path::new("/dev/dxg").exists();
    if has_gpu && std::env::var_os(ALWAYS_EMULATE).is_none() {
        return false;
    }
    // From the working folder, since the binary may have been built on another machine.
    let built = Command::new("tests/emulator/run")
        .args(["printenv", "LD_LIBRARY_PATH"])
        .output()
        .unwrap();
    assert!(
        built.status.success(),
        "{}",
        String::from_utf8_lossy(&built.stderr)
    );
    let path = String::from_utf8(built.stdout).unwrap();
    let folder = Path::new(path.trim_end().split(':').next().unwrap());
    for name in ["libcuda.so", "libnvrtc.so.13"] {
        // The product asks for these names, and the loader hands it what is already open.
        // SAFETY: the emulator's initialisers only allocate.
        std::mem::forget(unsafe { libloading::Library::new(folder.join(name)) }.unwrap());
    }
    true
});

/// Loads the emulator if there is no GPU. Every test calls this, directly or through [`device`],
/// before the product can look for a driver, since the product looks only once.
pub fn is_emulated() -> bool {
    *IS_EMULATED
}

pub fn device() -> Arc<Device> {
    is_emulated();
    Device::get_blocking(0).unwrap()
}

/// Runs `program` with a device.
pub fn command(program: impl AsRef<Path>) -> Command {
    if !is_emulated() {
        return Command::new(program.as_ref());
    }
    let mut command = Command::new(EMULATOR);
    command.arg(program.as_ref());
    command
}

pub async fn upload(batch: &RecordBatch) -> DeviceBatch {
    DeviceBatch::upload(&device(), batch).await.unwrap()
}

/// All of `batch` on the host.
pub async fn download(batch: &DeviceBatch) -> RecordBatch {
    let batches: Vec<_> = batch
        .clone()
        .download(usize::MAX)
        .try_collect()
        .await
        .unwrap();
    concat_batches(&batch.schema(), &batches).unwrap()
}
