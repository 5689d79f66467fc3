//! What a file may claim. docs/storage.md states these limits.

use datafusion::common::{Result, exec_err};

/// The bytes of a footer, and of all the column paths that its schema spells out.
pub const MOST_FOOTER_BYTES: usize = 256 << 20;

/// Refuses a footer of `len` bytes, before it is read, if that is too many.
pub fn check_footer_size(len: usize) -> Result<()> {
    check_limit("its footer", len as u64, "bytes", MOST_FOOTER_BYTES as u64)
}

/// Refuses a `subject` that claims more than `most` of some `unit`.
pub fn check_limit(subject: &str, claimed: u64, unit: &str, most: u64) -> Result<()> {
    match claimed <= most {
        true => Ok(()),
        false => exec_err!("{subject} claims {claimed} {unit}, and the limit is {most}"),
    }
}
