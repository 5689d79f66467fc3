//! Lets a partition that has run out of files take those that others have yet to open.
//!
//! Pruning often leaves all the work in the files of a few partitions.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use datafusion::datasource::listing::PartitionedFile;
use datafusion::execution::TaskContext;
use parking_lot::Mutex;

/// The latest run of a scan.
#[derive(Default)]
pub struct FileQueues(Mutex<Weak<Run>>);

/// The unopened files of the partitions that have started. A partition that has not keeps its own,
/// so any one may also be run alone.
struct Run {
    context: Arc<TaskContext>,
    queues: Mutex<HashMap<usize, VecDeque<PartitionedFile>>>,
}

impl FileQueues {
    /// The files for `partition` to read: its own `files` that nobody takes, then others'.
    pub fn join(
        &self,
        partition: usize,
        files: Vec<PartitionedFile>,
        context: &Arc<TaskContext>,
    ) -> impl Iterator<Item = PartitionedFile> + use<> {
        let mut latest = self.0.lock();
        // Another context, or a partition that starts twice, means that the plan is being run again.
        let run = latest.upgrade().filter(|run| {
            Arc::ptr_eq(&run.context, context) && !run.queues.lock().contains_key(&partition)
        });
        let run = run.unwrap_or_else(|| {
            Arc::new(Run {
                context: Arc::clone(context),
                queues: Mutex::default(),
            })
        });
        run.queues.lock().insert(partition, files.into());
        *latest = Arc::downgrade(&run);
        std::iter::from_fn(move || run.next(partition))
    }
}

impl Run {
    fn next(&self, partition: usize) -> Option<PartitionedFile> {
        let mut queues = self.queues.lock();
        let own = queues.get_mut(&partition)?.pop_front();
        own.or_else(|| {
            let longest = queues.values_mut().max_by_key(|queue| queue.len())?;
            // Its last file stays, so that small scans come out in the same partitions each time.
            (longest.len() > 1).then(|| longest.pop_back())?
        })
    }
}
