//! Kernel source, and its compilation on first use.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::{Arc, LazyLock, OnceLock};

use cudarc::driver::result::{function, module};
use cudarc::driver::sys::{self, CUfunction_attribute as FunctionAttribute};
use datafusion::common::{DataFusionError, Result};
use parking_lot::{Mutex, RwLock};

use super::Device;
use super::cache::KernelCache;
use super::driver::{During, Handle};
use super::nvrtc::{Nvrtc, Target};

/// A source file that travels inside the binary.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// What `#include` calls it.
    pub name: &'static str,
    /// Its contents.
    pub text: &'static str,
}

/// The [`Header`] for a file beside the calling one, or in a folder there.
macro_rules! source {
    ($name:literal $(, $folder:literal)?) => {
        $crate::device::Header {
            name: $name,
            text: include_str!(concat!($($folder,)? $name)),
        }
    };
}
pub(crate) use source;

/// What every module may include.
const COMMON_HEADERS: [Header; 5] = [
    source!("base.cuh", "include/"),
    source!("ptx.cuh", "include/"),
    source!("bits.cuh", "include/"),
    source!("warp.cuh", "include/"),
    source!("block.cuh", "include/"),
];

/// One `.cu` file with the headers that it needs beyond the common ones. Declare it as a `static`.
#[derive(Debug)]
pub struct Module {
    /// The `.cu` file.
    pub source: Header,
    /// Its own headers, among them those made by `shared!`.
    pub headers: &'static [Header],
}

static GENERATED: LazyLock<Mutex<HashMap<blake3::Hash, &'static Module>>> =
    LazyLock::new(Mutex::default);

impl Module {
    /// The module for source that was written at run time. Equal sources give the same module, which
    /// is compiled once and, like every other, stays for the life of the process.
    pub fn generated(name: &'static str, text: &str, headers: &'static [Header]) -> &'static Self {
        let mut hasher = blake3::Hasher::new();
        for part in headers.iter().map(|header| header.name).chain([name, text]) {
            hasher.update(part.as_bytes()).update(b"\0");
        }
        GENERATED
            .lock()
            .entry(hasher.finalize())
            .or_insert_with(|| {
                let text = text.to_owned().leak();
                let source = Header { name, text };
                Box::leak(Box::new(Self { source, headers }))
            })
    }

    /// Every module that [`Module::generated`] has made.
    pub fn all_generated() -> Vec<&'static Self> {
        GENERATED.lock().values().copied().collect()
    }

    /// The kernel declared as `KERNEL(threads) name(Arguments)` in this module.
    pub const fn kernel(&'static self, name: &'static str) -> Kernel {
        Kernel { module: self, name }
    }

    /// Every header that the source can include.
    pub fn all_headers(&self) -> Vec<Header> {
        [&COMMON_HEADERS[..], self.headers].concat()
    }

    /// Compiles the module to a cubin, without the cache.
    pub fn compile(&self, nvrtc: &Nvrtc, architecture: u32) -> Result<Vec<u8>> {
        self.compile_for(nvrtc, Target::Machine(architecture))
    }

    fn compile_for(&self, nvrtc: &Nvrtc, target: Target) -> Result<Vec<u8>> {
        nvrtc.compile(&self.source, &self.all_headers(), &options(target), target)
    }

    fn cache_key(&self, nvrtc: &Nvrtc, target: Target) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{:?} {:?}", nvrtc.version(), options(target)).as_bytes());
        for file in self.all_headers().iter().chain([&self.source]) {
            hasher
                .update(format!("\0{}\0", file.name).as_bytes())
                .update(file.text.as_bytes());
        }
        hasher.finalize()
    }

    fn id(&'static self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

fn options(target: Target) -> Vec<String> {
    // Fused multiply-adds would round differently from the host.
    // Line information is left out: it crashes NVRTC 12.0 for sm_90.
    let fixed = [
        "--std=c++17",
        "--fmad=false",
        "--device-int128",
        "--device-as-default-execution-space",
    ];
    fixed
        .map(String::from)
        .into_iter()
        .chain([target.option()])
        .collect()
}

/// A kernel's entry point.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    module: &'static Module,
    pub(super) name: &'static str,
}

#[derive(Default)]
struct ModuleSlot {
    loaded: OnceLock<Handle<sys::CUmod_st>>,
    /// Held while compiling, so that threads that need the same module compile it once.
    loading: Mutex<()>,
}

/// The modules and kernels that a device has loaded.
pub(super) struct LoadedModules {
    nvrtc: Arc<Nvrtc>,
    target: Target,
    cache: KernelCache,
    modules: Mutex<HashMap<usize, Arc<ModuleSlot>>>,
    functions: RwLock<HashMap<(usize, &'static str), Handle<sys::CUfunc_st>>>,
}

impl LoadedModules {
    pub(super) fn new(nvrtc: Arc<Nvrtc>, target: Target) -> Self {
        Self {
            nvrtc,
            target,
            cache: KernelCache::of_user(),
            modules: Mutex::default(),
            functions: RwLock::default(),
        }
    }

    fn slot(&self, module: &'static Module) -> Arc<ModuleSlot> {
        Arc::clone(self.modules.lock().entry(module.id()).or_default())
    }

    fn is_loaded(&self, module: &'static Module) -> bool {
        self.slot(module).loaded.get().is_some()
    }

    fn load(&self, source: &'static Module) -> Result<Handle<sys::CUmod_st>> {
        let slot = self.slot(source);
        let _loading = slot.loading.lock();
        if let Some(loaded) = slot.loaded.get() {
            return Ok(*loaded);
        }
        let key = source.cache_key(&self.nvrtc, self.target);
        let compile = || source.compile_for(&self.nvrtc, self.target);
        let cubin = self.cache.get_or_compile(key, compile)?;
        // SAFETY: the image is NVRTC's output, whole.
        let loaded = unsafe { module::load_data(cubin.as_ptr().cast()) };
        let loaded = Handle(loaded.during(&format!("load {}", source.source.name))?);
        Ok(*slot.loaded.get_or_init(|| loaded))
    }
}

impl Device {
    /// Loads `modules`, compiling in parallel those that need it. A launch loads its own module,
    /// so this only saves a job that needs several from compiling them in turn.
    #[doc(hidden)]
    pub fn load_modules(&self, modules: &[&'static Module]) -> Result<()> {
        std::thread::scope(|scope| {
            let missing = modules
                .iter()
                .filter(|module| !self.modules.is_loaded(module));
            let loads: Vec<_> = missing
                .map(|module| {
                    scope.spawn(|| {
                        let _current = self.context.enter()?;
                        self.modules.load(module).map(drop)
                    })
                })
                .collect();
            loads.into_iter().try_for_each(|load| {
                load.join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })
    }

    /// Whether none of `modules` has yet to be loaded.
    pub(crate) fn has_loaded(&self, modules: &[&'static Module]) -> bool {
        modules.iter().all(|module| self.modules.is_loaded(module))
    }

    /// [`Device::load_modules`], off Tokio's workers.
    pub(crate) async fn prepare(self: &Arc<Self>, modules: Vec<&'static Module>) -> Result<()> {
        if self.has_loaded(&modules) {
            return Ok(());
        }
        let device = Arc::clone(self);
        super::off_workers(move || device.load_modules(&modules)).await
    }

    pub(super) fn function(&self, kernel: Kernel) -> Result<sys::CUfunction> {
        let key = (kernel.module.id(), kernel.name);
        if let Some(function) = self.modules.functions.read().get(&key) {
            return Ok(function.0);
        }
        let loaded = self.modules.load(kernel.module)?;
        let name =
            CString::new(kernel.name).map_err(|error| DataFusionError::External(error.into()))?;
        let action = format!("find the kernel {}", kernel.name);
        // SAFETY: modules are never unloaded.
        let found = unsafe {
            let found = module::get_function(loaded.0, name).during(&action)?;
            let fixed = FunctionAttribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
            let fixed = function::get_function_attribute(found, fixed).during(&action)?;
            // Without this, a launch is held to 48 KB of shared memory.
            let dynamic = FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let most = self.attributes.shared_memory as i32 - fixed;
            function::set_function_attribute(found, dynamic, most).during(&action)?;
            found
        };
        self.modules.functions.write().insert(key, Handle(found));
        Ok(found)
    }
}
