//! The `gpu.*` options.

use std::any::Any;
use std::fmt;
use std::str::FromStr;

use datafusion::common::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};
use datafusion::common::{DataFusionError, Result, config_datafusion_err, config_err};
use datafusion::prelude::SessionContext;

/// When the device is used: the value of `gpu.mode`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum GpuMode {
    /// The device where it pays; the host where it does not, or there is none.
    #[default]
    Auto,
    /// The device for all that it supports, and an error without one.
    Force,
    /// Stock DataFusion's plans.
    Off,
}

impl FromStr for GpuMode {
    type Err = DataFusionError;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "force" => Ok(Self::Force),
            "off" => Ok(Self::Off),
            _ => config_err!("gpu.mode is auto, force or off, not '{text}'"),
        }
    }
}

impl fmt::Display for GpuMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Force => "force",
            Self::Off => "off",
        })
    }
}

/// The options under `gpu.`, which SQL changes with `SET`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuOptions {
    /// When the device is used.
    pub mode: GpuMode,
    /// Whether each batch decoded on the device is checked against the CPU reader.
    pub verify: bool,
    /// The CUDA ordinal of the device.
    pub device: usize,
    /// The most device memory that the process takes, in bytes. `None` is a share of what is free.
    pub memory_limit: Option<usize>,
    /// The most of that in which columns are kept for later queries. `None` is half.
    pub cache_size: Option<usize>,
    /// Whether local files are read past the page cache.
    pub direct_io: bool,
}

impl GpuOptions {
    /// A session's options, or the defaults where it has none.
    pub(crate) fn of(config: &ConfigOptions) -> Self {
        config.extensions.get::<Self>().cloned().unwrap_or_default()
    }
}

impl ConfigExtension for GpuOptions {
    const PREFIX: &'static str = "gpu";
}

// Not `extensions_options!`: it lists keys without their prefix, so `SHOW gpu.mode` finds nothing.
impl ExtensionOptions for GpuOptions {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        match key {
            "mode" => self.mode = value.parse()?,
            "verify" => self.verify = parse(key, value, "true or false")?,
            "device" => self.device = parse(key, value, "a device's number, from 0")?,
            "memory_limit" => self.memory_limit = parse_size(key, value)?,
            "cache_size" => self.cache_size = parse_size(key, value)?,
            "direct_io" => self.direct_io = parse(key, value, "true or false")?,
            _ => {
                let keys: Vec<_> = self.entries().into_iter().map(|entry| entry.key).collect();
                return config_err!("there is no option gpu.{key}, only {}", keys.join(", "));
            }
        }
        Ok(())
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        let entry = |key: &str, value: &dyn fmt::Display, description| ConfigEntry {
            key: format!("{}.{key}", Self::PREFIX),
            value: Some(value.to_string()),
            description,
        };
        vec![
            entry(
                "mode",
                &self.mode,
                "auto: the GPU where it pays, and the host where it does not or there is none. \
                 force: the GPU for all that it supports, and an error without one. \
                 off: stock DataFusion's plans.",
            ),
            entry(
                "verify",
                &self.verify,
                "Decode each batch on the CPU too, and fail the query if the GPU's differs.",
            ),
            entry(
                "device",
                &self.device,
                "Which GPU to use, numbered from 0 as CUDA numbers them.",
            ),
            entry(
                "memory_limit",
                &Size(self.memory_limit),
                "The most GPU memory that all queries and the cache take together, such as '8G'. \
                 auto: most of what is free on the card.",
            ),
            entry(
                "cache_size",
                &Size(self.cache_size),
                "The most GPU memory in which columns are kept for later queries, such as '8G'. \
                 auto: half of the limit. 0: none are kept or used.",
            ),
            entry(
                "direct_io",
                &self.direct_io,
                "Read local files past the operating system's page cache.",
            ),
        ]
    }
}

fn parse<T: FromStr>(key: &str, value: &str, expected: &str) -> Result<T> {
    let parsed = value.to_lowercase().parse();
    parsed.map_err(|_| config_datafusion_err!("gpu.{key} is {expected}, not '{value}'"))
}

fn parse_size(key: &str, value: &str) -> Result<Option<usize>> {
    if value.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    let with_unit = || SessionContext::parse_capacity_limit(key, &value.to_uppercase());
    let bytes = value.parse().or_else(|_| with_unit());
    bytes.map(Some).map_err(|_| {
        config_datafusion_err!("gpu.{key} is auto or a size such as '512M' or '8G', not '{value}'")
    })
}

/// A size as [`parse_size`] reads it.
struct Size(Option<usize>);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(bytes) = self.0 else {
            return f.write_str("auto");
        };
        let mut units = [(30, "G"), (20, "M"), (10, "K")].into_iter();
        let unit = units.find(|&(shift, _)| bytes > 0 && bytes.trailing_zeros() >= shift);
        let (shift, unit) = unit.unwrap_or((0, ""));
        write!(f, "{}{unit}", bytes >> shift)
    }
}
