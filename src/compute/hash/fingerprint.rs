//! Notices when the DataFusion in this build hashes otherwise than the kernels, as it may if a lock
//! file resolves another release of it or of foldhash. A join would then lose rows in silence.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, Int64Array, StringArray, StructArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field};
use datafusion::common::hash_utils::{combine_hashes, create_hashes};
use datafusion::common::{Result, not_impl_err};
use datafusion::physical_plan::repartition::REPARTITION_RANDOM_STATE;

/// [`fingerprint`] under the releases against which the tests prove the kernels.
const PROVEN: u64 = 0x0085_d2b8_47bb_6060;

/// Fails unless the kernels' hash is DataFusion's.
pub(crate) fn check_fingerprint() -> Result<()> {
    static FOUND: LazyLock<Option<u64>> = LazyLock::new(|| fingerprint().ok());
    match *FOUND {
        Some(PROVEN) => Ok(()),
        found => not_impl_err!(
            "The GPU does not know the hash of this build's DataFusion and foldhash ({found:x?})"
        ),
    }
}

/// A digest of the host's hashes under every rule, for a first key and a later one.
fn fingerprint() -> Result<u64> {
    use DataType::*;
    let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(0..8));
    let lengths = [0, 3, 7, 12, 16, 100, 200, 400];
    let letters = |count| ('a'..='z').cycle().take(count).collect::<String>();
    let texts: ArrayRef = Arc::new(StringArray::from_iter_values(lengths.map(letters)));
    let field = Arc::new(Field::new("n", Int64, false));
    let of_numbers = [
        Boolean,
        Int16,
        Int64,
        Float32,
        Float64,
        Decimal128(9, 2),
        Decimal256(9, 2),
        List(Arc::clone(&field)),
    ];
    let dictionary = Dictionary(Box::new(Int8), Box::new(Utf8));
    let of_texts = [Utf8, Binary, Utf8View, dictionary];
    let mut keys = (of_numbers.iter().map(|to| cast(&numbers, to)))
        .chain(of_texts.iter().map(|to| cast(&texts, to)))
        .collect::<Result<Vec<_>, _>>()?;
    keys.push(Arc::new(StructArray::from(vec![(field, numbers)])));
    keys.iter().try_fold(0, |digest, key| {
        let mut hashes = vec![0; key.len()];
        let state = REPARTITION_RANDOM_STATE.random_state();
        create_hashes([key, key], state, &mut hashes)?;
        Ok(hashes.into_iter().fold(digest, combine_hashes))
    })
}
