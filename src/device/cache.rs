//! Compiled kernels on disk. The cache is disposable: a missing, damaged or unwritable entry only
//! costs a compilation.
//!
//! An entry is a checksum followed by the cubin. The checksum is keyed by the entry's name, so a
//! file that was cut short, altered or renamed is never loaded.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::path::PathBuf;

use blake3::{Hash, OUT_LEN};
use datafusion::common::Result;

pub(super) struct KernelCache {
    folder: Option<PathBuf>,
}

impl KernelCache {
    /// The cache in the user's cache folder.
    pub(super) fn of_user() -> Self {
        Self {
            folder: dirs::cache_dir().map(|cache| cache.join("datafusion-cuda")),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        let entries = self.folder.iter().flat_map(fs::read_dir);
        entries.flatten().next().is_none()
    }

    pub(super) fn get_or_compile(
        &self,
        key: Hash,
        compile: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let folder = match self.private_folder() {
            Ok(folder) => folder,
            Err(error) => {
                log::debug!("Kernels are not cached: {error}");
                return compile();
            }
        };
        let path = folder.join(format!("{key}.cubin"));
        let checksum = |cubin: &[u8]| blake3::keyed_hash(key.as_bytes(), cubin);
        if let Ok(entry) = fs::read(&path)
            && let Some((stored, cubin)) = entry.split_first_chunk::<OUT_LEN>()
            && checksum(cubin) == *stored
        {
            return Ok(cubin.to_vec());
        }
        let cubin = compile()?;
        let store = || -> io::Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(checksum(&cubin).as_bytes())?;
            file.write_all(&cubin)?;
            file.persist(&path)?;
            Ok(())
        };
        if let Err(error) = store() {
            log::debug!("{} was not cached: {error}", path.display());
        }
        Ok(cubin)
    }

    /// The folder, if only this user can put code in it.
    fn private_folder(&self) -> io::Result<&PathBuf> {
        let folder = self.folder.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(folder)?;
        #[cfg(unix)]
        {
            use std::os::unix::fs::MetadataExt;
            let found = fs::metadata(folder)?;
            // SAFETY: geteuid has no preconditions.
            let user = unsafe { libc::geteuid() };
            if found.uid() != user || found.mode() & 0o022 != 0 {
                return Err(io::Error::other(
                    "other users can write to the cache folder",
                ));
            }
        }
        Ok(folder)
    }
}

#[cfg(test)]
#[cfg(unix)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn fetch(cache: &KernelCache, fresh: &[u8]) -> Vec<u8> {
        cache
            .get_or_compile(blake3::hash(b"key"), || Ok(fresh.to_vec()))
            .unwrap()
    }

    #[test]
    fn serves_what_it_stored_until_that_is_damaged_or_deleted() {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path().join("cache");
        let cache = KernelCache {
            folder: Some(folder.clone()),
        };
        assert_eq!(fetch(&cache, b"first"), b"first");
        assert_eq!(fetch(&cache, b"second"), b"first");
        assert_eq!(
            fs::metadata(&folder).unwrap().permissions().mode() & 0o777,
            0o700
        );

        let entry = fs::read_dir(&folder)
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .path();
        let whole = fs::read(&entry).unwrap();
        for kept in [0, OUT_LEN, whole.len() - 1] {
            fs::write(&entry, &whole[..kept]).unwrap();
            assert_eq!(fetch(&cache, b"third"), b"third");
        }
        fs::remove_dir_all(&folder).unwrap();
        assert_eq!(fetch(&cache, b"fourth"), b"fourth");
    }

    #[test]
    fn ignores_a_folder_that_others_can_write() {
        let folder = tempfile::tempdir().unwrap();
        let cache = KernelCache {
            folder: Some(folder.path().join("cache")),
        };
        fetch(&cache, b"first");
        fs::set_permissions(
            folder.path().join("cache"),
            PermissionsExt::from_mode(0o777),
        )
        .unwrap();
        assert_eq!(fetch(&cache, b"second"), b"second");
    }
}
