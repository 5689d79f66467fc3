//! Makes what a listing says of a file name one version of it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use object_store::ObjectMeta;

use crate::device::off_workers;
use crate::format::local::stamped_time;
use crate::format::version::strong_tag;

/// The kernel's clock for files moves every 10 ms, or more often.
const FINE_TICK: Duration = Duration::from_millis(20);
/// FAT counts in twos of seconds.
const COARSE_TICK: Duration = Duration::from_secs(2).saturating_add(FINE_TICK);

/// If its store gives `file` no version, gives it one that no other listing has, so that nothing
/// cached is used for it.
pub fn ensure_version(file: &mut ObjectMeta) {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    if strong_tag(file).is_none() && file.version.is_none() {
        file.version = Some(format!("unknown-{}", NEXT.fetch_add(1, Relaxed)));
    }
}

/// Where a file's version is a time, a write within the same tick of the clock would go unseen.
/// This waits for that tick to pass, so that whatever is read afterwards stands for the version.
///
/// Web servers make even strong ETags of a size and a time in seconds.
pub async fn settle(file: &ObjectMeta, is_web_server: bool, listed_at: SystemTime) {
    let (time, tick) = match stamped_time(file) {
        Some(time) if time.subsec_nanos() > 0 => (SystemTime::UNIX_EPOCH + time, FINE_TICK),
        Some(time) => (SystemTime::UNIX_EPOCH + time, COARSE_TICK),
        None if is_web_server || strong_tag(file).is_none() => {
            (file.last_modified.into(), COARSE_TICK)
        }
        None => return,
    };
    // A later time was set by hand, or by a clock that is ahead.
    if time + tick > listed_at
        && time <= listed_at + tick
        && let Ok(rest) = (time + tick).duration_since(SystemTime::now())
    {
        // Not Tokio's timer, which a runtime need not have.
        let wait = move || {
            std::thread::sleep(rest);
            Ok(())
        };
        off_workers(wait).await.ok();
    }
}
