//! Finds and calls NVRTC, the run-time compiler, which does not come with the driver.
//!
//! cudarc's bindings are not used here: they load the first library of a bare name, which may be
//! too new for the driver or too old for the card.

use std::env;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};

use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};
use libloading::Library;

use super::module::Header;

const MAJOR_VERSIONS: [u32; 2] = [13, 12];

type Program = *mut c_void;
type Texts = *const *const c_char;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> c_int;

/// What kernels are compiled to, for an architecture such as 75.
#[derive(Clone, Copy)]
pub(super) enum Target {
    /// A cubin.
    Machine(u32),
    /// PTX, which the driver finishes for this or any later architecture.
    Portable(u32),
}

impl Target {
    pub(super) fn architecture(self) -> u32 {
        let (Self::Machine(architecture) | Self::Portable(architecture)) = self;
        architecture
    }

    pub(super) fn option(self) -> String {
        match self {
            Self::Machine(architecture) => format!("-arch=sm_{architecture}"),
            Self::Portable(architecture) => format!("-arch=compute_{architecture}"),
        }
    }

    /// What NVRTC's functions call it.
    fn kind(self) -> &'static str {
        match self {
            Self::Machine(_) => "CUBIN",
            Self::Portable(_) => "PTX",
        }
    }
}

/// A loaded NVRTC library.
pub struct Nvrtc {
    library: Library,
    _builtins: Vec<Library>,
    version: (c_int, c_int),
}

impl Nvrtc {
    /// The first installed NVRTC that knows `architecture` and whose code a driver for CUDA
    /// `driver_major` can load.
    pub fn find(driver_major: u32, architecture: u32) -> Option<Self> {
        let names = MAJOR_VERSIONS
            .iter()
            .filter(|major| **major <= driver_major)
            .map(|major| PathBuf::from(format!("libnvrtc.so.{major}")));
        let installed = std::iter::once_with(install_folders)
            .flatten()
            .flat_map(|folder| names.clone().map(move |name| folder.join(name)));
        (names.clone().chain(installed))
            .filter_map(|path| Self::open(&path).ok())
            .find(|nvrtc| nvrtc.knows(architecture).unwrap_or(false))
    }

    fn open(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: loading NVIDIA's libraries runs only their own initialisers.
        let load = |path: &Path| unsafe { Library::new(path) };
        let library = load(path)?;
        // NVRTC asks the loader for its companion by bare name, which fails off the loader path.
        let builtins = match path.parent().filter(|_| path.is_absolute()) {
            Some(folder) => matches(folder, "libnvrtc-builtins.so.*.*"),
            None => Vec::new(),
        };
        let mut version = (0, 0);
        // SAFETY: the signature is nvrtc.h's.
        unsafe {
            type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
            library.get::<Version>("nvrtcVersion")?(&mut version.0, &mut version.1);
        }
        let _builtins = builtins.iter().flat_map(|path| load(path)).collect();
        Ok(Self {
            library,
            _builtins,
            version,
        })
    }

    fn knows(&self, architecture: u32) -> Result<bool> {
        type GetInts = unsafe extern "C" fn(*mut c_int) -> c_int;
        let mut count = 0;
        // SAFETY: the signatures are nvrtc.h's, and the list has the length that NVRTC asked for.
        unsafe {
            self.function::<GetInts>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut known = vec![0; count as usize];
            self.function::<GetInts>("nvrtcGetSupportedArchs")?(known.as_mut_ptr());
            Ok(known.contains(&(architecture as c_int)))
        }
    }

    pub(super) fn version(&self) -> (c_int, c_int) {
        self.version
    }

    /// Compiles `source` for `target`, which `options` name.
    pub(super) fn compile(
        &self,
        source: &Header,
        headers: &[Header],
        options: &[String],
        target: Target,
    ) -> Result<Vec<u8>> {
        type Create = unsafe extern "C" fn(
            *mut Program,
            *const c_char,
            *const c_char,
            c_int,
            Texts,
            Texts,
        ) -> c_int;
        type Compile = unsafe extern "C" fn(Program, c_int, Texts) -> c_int;
        type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

        let main = CStrings::try_new([source.text, source.name])?;
        let texts = CStrings::try_new(headers.iter().map(|header| header.text))?;
        let names = CStrings::try_new(headers.iter().map(|header| header.name))?;
        let options = CStrings::try_new(options.iter().map(String::as_str))?;
        let mut program = std::ptr::null_mut();
        // SAFETY: the signatures are nvrtc.h's, the strings outlive the calls, and the program is
        // used only between its creation and its destruction.
        unsafe {
            let status = self.function::<Create>("nvrtcCreateProgram")?(
                &mut program,
                main.pointers[0],
                main.pointers[1],
                headers.len() as c_int,
                texts.pointers.as_ptr(),
                names.pointers.as_ptr(),
            );
            if status != 0 {
                return exec_err!("NVRTC could not open {} (status {status})", source.name);
            }
            let status = self.function::<Compile>("nvrtcCompileProgram")?(
                program,
                options.pointers.len() as c_int,
                options.pointers.as_ptr(),
            );
            let output = self.output(
                program,
                if status == 0 {
                    target.kind()
                } else {
                    "ProgramLog"
                },
            );
            self.function::<Destroy>("nvrtcDestroyProgram")?(&mut program);
            if status == 0 {
                return output;
            }
            let log = output?;
            let log = CStr::from_bytes_until_nul(&log)
                .unwrap_or_default()
                .to_string_lossy();
            exec_err!(
                "NVRTC could not compile {} (status {status}):\n{log}",
                source.name
            )
        }
    }

    /// # Safety
    /// `program` must be live.
    unsafe fn output(&self, program: Program, kind: &str) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the signatures are nvrtc.h's, and the buffer has the size that NVRTC asked for.
        unsafe {
            self.function::<GetSize>(&format!("nvrtcGet{kind}Size"))?(program, &mut size);
            let mut bytes = vec![0; size];
            self.function::<GetBytes>(&format!("nvrtcGet{kind}"))?(program, bytes.as_mut_ptr());
            Ok(bytes)
        }
    }

    /// # Safety
    /// `F` must be the function's signature.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller's promise.
        let symbol = unsafe { self.library.get::<F>(name) };
        Ok(*symbol.map_err(|error| exec_datafusion_err!("NVRTC lacks {name}: {error}"))?)
    }
}

struct CStrings {
    _owners: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStrings {
    fn try_new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let owners: Result<Vec<_>, _> = texts.into_iter().map(CString::new).collect();
        let _owners = owners.map_err(|error| DataFusionError::External(Box::new(error)))?;
        let pointers = _owners.iter().map(|text| text.as_ptr()).collect();
        Ok(Self { _owners, pointers })
    }
}

/// Where the CUDA toolkit, conda and pip put NVRTC.
fn install_folders() -> Vec<PathBuf> {
    let paths = |variable| match env::var_os(variable) {
        Some(list) => env::split_paths(&list)
            .filter(|path| path.is_absolute())
            .collect(),
        None => Vec::new(),
    };
    let mut prefixes: Vec<PathBuf> = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "VIRTUAL_ENV"]
        .into_iter()
        .flat_map(paths)
        .collect();
    prefixes.extend(
        paths("PATH")
            .iter()
            .filter_map(|bin| Some(bin.parent()?.to_owned())),
    );
    if let Some(home) = dirs::home_dir() {
        prefixes.push(home.join(".local"));
        prefixes.extend(matches(&home, ".pyenv/versions/*"));
    }
    prefixes.extend(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));

    let mut packages = paths("PYTHONPATH");
    packages.extend(
        prefixes
            .iter()
            .flat_map(|prefix| matches(prefix, "lib*/python3*/*-packages")),
    );
    let toolkits = prefixes
        .iter()
        .flat_map(|prefix| [prefix.join("lib64"), prefix.join("lib")]);
    let wheels = packages
        .iter()
        .flat_map(|folder| matches(folder, "nvidia/cu*/lib"));
    toolkits.chain(wheels).collect()
}

fn matches(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let folder = glob::Pattern::escape(&folder.to_string_lossy());
    glob::glob(&format!("{folder}/{pattern}"))
        .into_iter()
        .flatten()
        .flatten()
        .collect()
}
