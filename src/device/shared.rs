//! Definitions that Rust and the kernels share, written once.

use std::fmt;
use std::marker::PhantomData;

/// A device address: `T*` in a kernel. [`Stream::ptr`](super::Stream::ptr) makes one.
#[repr(transparent)]
pub struct Ptr<T>(pub(super) u64, PhantomData<fn() -> T>);

impl<T> Ptr<T> {
    /// The null pointer.
    pub const NULL: Self = Self::at(0);

    pub(super) const fn at(address: u64) -> Self {
        Self(address, PhantomData)
    }

    /// The address `count` elements further on.
    pub fn offset(self, count: usize) -> Self {
        Self::at(self.0 + (count * size_of::<T>()) as u64)
    }

    /// Takes this as an offset from null, made before the memory was, and moves it to `start`.
    pub fn within(self, start: Ptr<u8>) -> Self {
        Self::at(start.0 + self.0)
    }

    /// The same address, as a pointer to `U`.
    pub fn cast<U>(self) -> Ptr<U> {
        Ptr::at(self.0)
    }
}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Default for Ptr<T> {
    fn default() -> Self {
        Self::NULL
    }
}

impl<T> fmt::Debug for Ptr<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// An array type whose spelling is valid in both languages.
pub type Array<T, const N: usize> = [T; N];

/// What a kernel passed to `report`: of all reports to one error word, that of the lowest item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    /// Which page, row or other item is at fault.
    pub item: u32,
    /// What is wrong with it.
    pub code: u32,
}

impl Report {
    /// Reads an error word, which starts as zero.
    pub fn from_word(word: u64) -> Option<Self> {
        (word != 0).then_some(Self {
            item: (!word >> 32) as u32,
            code: !word as u32,
        })
    }
}

/// Defines constants, enums and `#[repr(C)]` structs, and a [`Header`](super::Header) that
/// declares the same to kernels.
///
/// It starts with the header's name in Rust and in `#include`: `TABLES = "tables.cuh";`, or
/// `TABLES = "tables.cuh" includes "other.cuh";`. Types and values are copied as text, so they must read the
/// same in both languages: `u32`, `f64`, `bool`, `Ptr<T>`, `Array<T, N>`, other shared items, and
/// numbers without underscores.
macro_rules! shared {
    ($header:ident = $file:literal $(includes $($other:literal),+)?; $($items:tt)*) => {
        shared!(@items $header $file [
            "#include \"base.cuh\"\n" $($(, "#include \"", $other, "\"\n")+)?
        ] $($items)*);
    };
    (@items $header:ident $file:literal [$($text:expr),*]) => {
        pub(crate) const $header: $crate::device::Header =
            $crate::device::Header { name: $file, text: concat!("#pragma once\n", $($text),*) };
    };
    (@items $header:ident $file:literal [$($text:expr),*]
        $(#[$meta:meta])* $vis:vis const $name:ident: $type:ty = $value:expr; $($rest:tt)*
    ) => {
        #[allow(dead_code, reason = "only kernels may use it")]
        $(#[$meta])* $vis const $name: $type = $value;
        shared!(@items $header $file [$($text,)* concat!(
            "constexpr ", stringify!($type), " ", stringify!($name), " = ", stringify!($value), ";\n"
        )] $($rest)*);
    };
    (@items $header:ident $file:literal [$($text:expr),*]
        $(#[$meta:meta])* $vis:vis enum $name:ident: $repr:ident {
            $($(#[$variant_meta:meta])* $variant:ident),* $(,)?
        }
        $($rest:tt)*
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr($repr)]
        $vis enum $name { $($(#[$variant_meta])* $variant),* }
        impl TryFrom<$repr> for $name {
            type Error = $repr;
            fn try_from(code: $repr) -> Result<Self, $repr> {
                [$(Self::$variant),*].get(code as usize).copied().ok_or(code)
            }
        }
        shared!(@items $header $file [$($text,)* concat!(
            "enum class ", stringify!($name), " : ", stringify!($repr), " {\n",
            $("  ", stringify!($variant), ",\n",)* "};\n"
        )] $($rest)*);
    };
    (@items $header:ident $file:literal [$($text:expr),*]
        $(#[$meta:meta])* $vis:vis struct $name:ident {
            $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)?
        }
        $($rest:tt)*
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug)]
        #[repr(C)]
        $vis struct $name { $($(#[$field_meta])* $vis $field: $type),* }
        shared!(@items $header $file [$($text,)* concat!(
            "struct ", stringify!($name), " {\n",
            $("  ", stringify!($type), " ", stringify!($field), ";\n",)* "};\n"
        )] $($rest)*);
    };
}
pub(crate) use shared;
