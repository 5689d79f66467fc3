//! Finds out whether a card can be used, and if not, what is missing.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUresult};
use parking_lot::Mutex;

use super::driver::{Attributes, describe};
use super::nvrtc::{Nvrtc, Target};

const OLDEST_CUDA: u32 = 12;
const OLDEST_ARCHITECTURE: u32 = 75;
const TARGET_VARIABLE: &str = "DATAFUSION_CUDA_ARCH";

/// A card that can be used, with a compiler for it.
#[derive(Clone)]
pub(super) struct Card {
    pub(super) attributes: Attributes,
    pub(super) target: Target,
    pub(super) nvrtc: Arc<Nvrtc>,
}

enum Missing {
    /// The ordinary state of a machine without a GPU.
    Hardware(String),
    /// There is a card, so the user will want to hear why it idles.
    Software(String),
}

impl From<DriverError> for Missing {
    fn from(error: DriverError) -> Self {
        match error.0 {
            CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => {
                Self::Hardware("no NVIDIA GPU was found".into())
            }
            _ => Self::Software(format!(
                "the NVIDIA driver reports {}; run `nvidia-smi` to check it",
                describe(error)
            )),
        }
    }
}

static CARDS: Mutex<BTreeMap<usize, Result<Card, String>>> = Mutex::new(BTreeMap::new());

/// What is missing, if that can be told without waking a driver or waiting for one.
pub(super) fn known_missing(ordinal: usize) -> Option<String> {
    static MAY_HAVE_DRIVER: LazyLock<bool> = LazyLock::new(|| {
        ["/dev/nvidiactl", "/dev/dxg"]
            .iter()
            .any(|file| Path::new(file).exists())
    });
    if !*MAY_HAVE_DRIVER {
        return card(ordinal).err();
    }
    let cards = CARDS.try_lock_for(Duration::from_micros(100))?;
    cards.get(&ordinal)?.as_ref().err().cloned()
}

pub(super) fn card(ordinal: usize) -> Result<Card, String> {
    let mut cards = CARDS.lock();
    let found = cards.entry(ordinal).or_insert_with(|| {
        examine(ordinal).map_err(|missing| match missing {
            Missing::Hardware(reason) => reason,
            Missing::Software(reason) => {
                log::warn!("The GPU cannot be used: {reason}");
                reason
            }
        })
    });
    found.clone()
}

/// From now on the card cannot be used, since its context failed with `error`.
pub(super) fn mark_lost(ordinal: usize, error: &str) {
    let reason = format!("the GPU's context is lost until the program restarts ({error})");
    log::warn!("The GPU cannot be used: {reason}");
    CARDS.lock().insert(ordinal, Err(reason));
}

fn examine(ordinal: usize) -> Result<Card, Missing> {
    if !cfg!(target_os = "linux") {
        return Err(Missing::Hardware("the GPU path needs Linux".into()));
    }
    // SAFETY: loading the NVIDIA driver's library runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(Missing::Hardware(
            "no NVIDIA driver (libcuda) was found".into(),
        ));
    }
    result::init()?;
    let count = result::device::get_count()? as usize;
    if ordinal >= count {
        let reason = format!("there is no GPU {ordinal}; the driver sees {count}");
        return Err(Missing::Hardware(reason));
    }
    let handle = result::device::get(ordinal as i32)?;

    let mut version = 0;
    // SAFETY: the driver writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    let cuda = version as u32 / 1000;
    if cuda < OLDEST_CUDA {
        return Err(Missing::Software(format!(
            "the NVIDIA driver supports CUDA {cuda}, and {OLDEST_CUDA} is needed; \
             install driver 525 or newer"
        )));
    }
    let attributes = Attributes::read(handle, version)?;
    let Attributes {
        name, architecture, ..
    } = &attributes;
    if *architecture < OLDEST_ARCHITECTURE {
        return Err(Missing::Software(format!(
            "the {name} is sm_{architecture}, and Turing (sm_{OLDEST_ARCHITECTURE}) is needed"
        )));
    }
    let target = target_for(*architecture)?;
    let nvrtc = Nvrtc::find(cuda, target.architecture()).ok_or_else(|| {
        let package = match cuda {
            OLDEST_CUDA => "nvidia-cuda-nvrtc-cu12",
            _ => "'nvidia-cuda-nvrtc==13.*'",
        };
        Missing::Software(format!(
            "the {name} needs the kernel compiler NVRTC, which was not found; \
             run `pip install --upgrade {package}`"
        ))
    })?;
    Ok(Card {
        attributes,
        target,
        nvrtc: Arc::new(nvrtc),
    })
}

/// What to compile for a card of `architecture`.
fn target_for(architecture: u32) -> Result<Target, Missing> {
    let Some(wanted) = std::env::var_os(TARGET_VARIABLE) else {
        return Ok(Target::Machine(architecture));
    };
    let wanted = wanted.to_string_lossy();
    match wanted.strip_prefix("compute_").map(str::parse) {
        Some(Ok(older)) if (OLDEST_ARCHITECTURE..=architecture).contains(&older) => {
            Ok(Target::Portable(older))
        }
        _ => Err(Missing::Software(format!(
            "{TARGET_VARIABLE} is from compute_{OLDEST_ARCHITECTURE} to compute_{architecture}, \
             not '{wanted}'"
        ))),
    }
}
