//! The pipeline that decodes selections on the device.
//!
//! Row groups are gathered into rounds, which may span files. A round is one job on a stream of its
//! own: it finds the pages, sends them, and decodes them into a batch for each file. Several rounds
//! are in flight, so that one's transfer hides another's kernels.

use std::sync::Arc;

use datafusion::common::{DataFusionError, Result};
use futures::future::try_join_all;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use itertools::{Itertools, izip};

use super::ScanMetrics;
use crate::array::DeviceBatch;
use crate::device::{Device, Share, Stream, Turn, in_task, is_too_large};
use crate::format::selection::{RowGroupSelection, Selection};
use crate::format::storage::SMALL_FILE_BYTES;
use crate::format::{Format, OnDevice, Piece, Size};

/// Enough work to fill the card, and little enough that the link is soon fed again.
const ROUND_STORED_BYTES: usize = 64 << 20;
/// Enough small files to share the cost of its launches and waits.
const ROUND_FILES: usize = 128;
/// A round holds each of its large files open, so a scan's rounds share this many.
const OPEN_FILES: usize = 256;
const ROUNDS_IN_FLIGHT: usize = 6;
/// How often rows that do not fit are halved before the host takes them.
const MOST_HALVINGS: u32 = 4;
/// With less, no cut would fit.
const LEAST_LIMIT: usize = 48 << 10;
const HOST_BATCH_ROWS: usize = 8192;

/// Selections, each with a tag of the caller's.
pub type Tagged<T, F> = Vec<(T, Selection<F>)>;
/// Batches, each with the tag and the exact rows that it came from.
pub type Decoded<T, F> = BoxStream<'static, Result<(T, Selection<F>, DeviceBatch)>>;

/// Decodes one partition of a scan.
#[derive(Clone)]
pub struct DeviceDecoder {
    device: Arc<Device>,
    reader: Option<Arc<Reader>>,
    metrics: ScanMetrics,
    in_flight: usize,
    most_files: usize,
    /// The device memory that a round may take outside a query.
    most_bytes: usize,
}

/// One of the partitions of a query's scan that are being read.
struct Reader {
    share: Arc<Share>,
    /// Held by each of them, and by the scan.
    all: Arc<()>,
}

/// What became of a round.
enum Outcome<T, F: Format> {
    Decoded(Vec<(T, Selection<F>, DeviceBatch)>),
    /// To be decoded in these smaller rounds.
    Cut(Vec<Vec<(T, Piece<F>)>>),
    ForHost(Tagged<T, F>),
}

impl DeviceDecoder {
    /// A decoder that shares `device` with those of the scan's other `partitions`.
    pub fn new(device: Arc<Device>, partitions: usize, metrics: ScanMetrics) -> Self {
        let in_flight = ROUNDS_IN_FLIGHT.div_ceil(partitions.max(1)).max(2);
        let rounds = in_flight * partitions.max(1);
        let most_bytes = device.memory_limit() / (2 * rounds).max(64);
        Self {
            device,
            reader: None,
            metrics,
            in_flight,
            most_files: OPEN_FILES.div_ceil(rounds),
            most_bytes,
        }
    }

    /// Keeps the rounds within a query's `share`, with those of the others that hold `readers`.
    pub(crate) fn within(self, share: Arc<Share>, readers: &Arc<()>) -> Self {
        let all = Arc::clone(readers);
        let reader = Some(Arc::new(Reader { share, all }));
        Self { reader, ..self }
    }

    /// The device memory that a round may take now. A larger row group is cut up.
    fn most_bytes(&self) -> usize {
        let Some(Reader { share, all }) = self.reader.as_deref() else {
            return self.most_bytes.max(1);
        };
        // A round may outlive its scan, if the query ends early.
        let rounds = (Arc::strong_count(all) - 1).max(1) * self.in_flight;
        (share.bytes() / (2 * rounds)).clamp(1, share.batch_bytes())
    }

    /// Sets the device memory that a round may take.
    pub fn with_most_bytes(self, most_bytes: usize) -> Self {
        Self { most_bytes, ..self }
    }

    /// The batches of `files`, in order.
    pub fn decode<T: Clone + Send + 'static, F: Format>(
        self,
        files: BoxStream<'static, Result<(T, Selection<F>)>>,
    ) -> Decoded<T, F> {
        let (this, in_flight) = (self.clone(), self.in_flight);
        // As tasks, rounds go on while the reader is busy with an earlier batch.
        let start = move |round| in_task(this.clone().first_try(round));
        let outcomes = self.rounds(files).map_ok(start).try_buffered(in_flight);
        outcomes
            .map_ok(move |outcome| self.follow(outcome, 0))
            .try_flatten()
            .boxed()
    }

    /// Gathers the row groups of `files` into rounds.
    pub fn rounds<T: Clone + Send + 'static, F: Format>(
        &self,
        files: BoxStream<'static, Result<(T, Selection<F>)>>,
    ) -> BoxStream<'static, Result<Tagged<T, F>>> {
        // On a large card that is two row groups of a wide table. Zstandard takes as long for one.
        let mut gathering = Gathering::new(self.most_bytes() / 3, self.most_files);
        let ends = files.map_ok(Some).chain(stream::iter([Ok(None)]));
        let rounds = ends.map_ok(move |file| match file {
            Some((tag, selection)) => gathering.add(&tag, &selection),
            None => gathering.take().into_iter().collect(),
        });
        rounds
            .map_ok(|rounds| stream::iter(rounds).map(Ok))
            .try_flatten()
            .boxed()
    }

    async fn first_try<T: Clone + Send + 'static, F: Format>(
        self,
        round: Tagged<T, F>,
    ) -> Result<Outcome<T, F>> {
        if self.device.memory_limit() < LEAST_LIMIT {
            return Ok(Outcome::ForHost(round));
        }
        let selections = round
            .iter()
            .map(|(_, selection)| selection.clone())
            .collect_vec();
        let opened = match try_join_all(selections.into_iter().map(F::open)).await {
            Err(error) if is_for_host(&error) => return Ok(Outcome::ForHost(round)),
            opened => opened?,
        };
        let device = Arc::clone(&self.device);
        let turn = device.turn_at_link().await;
        let job = move |stream: &Stream| {
            let located = match F::locate(stream, opened) {
                Err(error) if is_for_host(&error) => return Ok(Outcome::ForHost(round)),
                located => located?,
            };
            let pieces = izip!(round, located);
            let pieces =
                pieces.map(|((tag, selection), located)| (tag, Piece { located, selection }));
            let pieces = pieces.collect_vec();
            if let [(tag, piece)] = &pieces[..]
                && let [group] = &piece.selection.row_groups[..]
                && let parts @ 2.. = F::size(&piece.selection, group)
                    .decoded
                    .div_ceil(self.most_bytes())
            {
                return Ok(Outcome::Cut(cut(tag, piece, parts)));
            }
            self.try_pieces(stream, pieces, 0, turn)
        };
        device.run(job).await
    }

    fn try_pieces<T: Clone, F: Format>(
        &self,
        stream: &Stream,
        round: Vec<(T, Piece<F>)>,
        halvings: u32,
        turn: Turn,
    ) -> Result<Outcome<T, F>> {
        stream.give_way();
        let pieces = round.iter().map(|(_, piece)| piece.clone()).collect();
        let decoded = F::fetch(stream, pieces).and_then(|fetched| {
            drop(turn);
            self.metrics.bytes_to_device.add(fetched.bytes());
            let batches = fetched.decode(stream, self.most_bytes().saturating_mul(2))?;
            self.metrics.pages_decoded_on_device.add(fetched.pages());
            Ok(batches)
        });
        let selections =
            |round: Vec<(T, Piece<F>)>| round.into_iter().map(|(t, p)| (t, p.selection));
        match decoded {
            Ok(batches) => {
                let both = izip!(selections(round), batches);
                Ok(Outcome::Decoded(
                    both.map(|((tag, rows), batch)| (tag, rows, batch))
                        .collect(),
                ))
            }
            Err(error) if is_too_large(&error) && halvings < MOST_HALVINGS => Ok(Outcome::Cut(
                round
                    .iter()
                    .flat_map(|(tag, piece)| cut(tag, piece, 2))
                    .collect(),
            )),
            Err(error) if is_too_large(&error) || is_for_host(&error) => {
                log::debug!("Decoding on the host: {error}");
                Ok(Outcome::ForHost(selections(round).collect()))
            }
            Err(error) => Err(error),
        }
    }

    fn follow<T: Clone + Send + 'static, F: Format>(
        &self,
        outcome: Outcome<T, F>,
        halvings: u32,
    ) -> Decoded<T, F> {
        let this = self.clone();
        match outcome {
            Outcome::Decoded(batches) => stream::iter(batches).map(Ok).boxed(),
            Outcome::ForHost(round) => stream::iter(round)
                .flat_map(move |(tag, rows)| this.through_host(tag, rows))
                .boxed(),
            Outcome::Cut(rounds) => {
                let tries = stream::iter(rounds).map(move |round| {
                    let (this, job) = (this.clone(), this.clone());
                    // A task, so that a reader who pauses does not sit on a turn.
                    in_task(async move {
                        let turn = this.device.turn_at_link().await;
                        let job = move |stream: &Stream| {
                            job.try_pieces(stream, round, halvings + 1, turn)
                        };
                        let outcome = this.device.run(job).await;
                        outcome.map(|outcome| this.follow(outcome, halvings + 1))
                    })
                });
                tries
                    .buffered(if halvings == 0 { 2 } else { 1 })
                    .try_flatten()
                    .boxed()
            }
        }
    }

    fn through_host<T: Clone + Send + 'static, F: Format>(
        &self,
        tag: T,
        rows: Selection<F>,
    ) -> Decoded<T, F> {
        let (device, metrics) = (Arc::clone(&self.device), self.metrics.clone());
        let batches =
            F::decode_on_host(rows.clone(), HOST_BATCH_ROWS, metrics.pages_decoded_on_host);
        let mut done = 0;
        let uploaded = batches.and_then(move |batch| {
            let (device, tag) = (Arc::clone(&device), tag.clone());
            let rows = rows.slice(done, batch.num_rows());
            done += batch.num_rows();
            metrics.bytes_to_device.add(batch.get_array_memory_size());
            async move { Ok((tag, rows, DeviceBatch::upload(&device, &batch).await?)) }
        });
        uploaded.boxed()
    }
}

fn is_for_host(error: &DataFusionError) -> bool {
    matches!(error.find_root(), DataFusionError::NotImplemented(_))
}

/// About `parts` rounds, each of an equal share of `piece`'s rows.
fn cut<T: Clone, F: Format>(tag: &T, piece: &Piece<F>, parts: usize) -> Vec<Vec<(T, Piece<F>)>> {
    // Only a damaged footer claims a row group that needs more.
    const MOST_PARTS: usize = 1 << 12;
    let rows = piece.selection.num_rows();
    let each = rows.div_ceil(parts.min(MOST_PARTS));
    let part = |start: usize| {
        let selection = piece.selection.slice(start, each.min(rows - start));
        vec![(
            tag.clone(),
            Piece {
                located: Arc::clone(&piece.located),
                selection,
            },
        )]
    };
    (0..rows).step_by(each).map(part).collect()
}

/// The round that is being put together.
struct Gathering<T, F: Format> {
    round: Tagged<T, F>,
    size: Size,
    most_decoded: usize,
    most_files: usize,
}

impl<T: Clone, F: Format> Gathering<T, F> {
    fn new(most_decoded: usize, most_files: usize) -> Self {
        Self {
            round: Vec::new(),
            size: Size::default(),
            most_decoded,
            most_files,
        }
    }

    /// Returns the rounds that `selection` completes.
    fn add(&mut self, tag: &T, selection: &Selection<F>) -> Vec<Tagged<T, F>> {
        let mut complete = Vec::new();
        let mut is_in_round = false;
        let has_rows = |group: &&RowGroupSelection| selection.selected_rows(group) > 0;
        for group in selection.row_groups.iter().filter(has_rows) {
            let size = F::size(selection, group);
            if size.decoded > self.most_decoded || self.is_full(is_in_round) {
                complete.extend(self.take());
            }
            match self.round.last_mut().filter(|_| is_in_round) {
                Some((_, last)) => last.row_groups.push(group.clone()),
                None => self
                    .round
                    .push((tag.clone(), selection.with_row_groups(vec![group.clone()]))),
            }
            self.size += size;
            is_in_round = true;
        }
        if self.is_full(false) {
            complete.extend(self.take());
        }
        complete
    }

    fn is_full(&self, same_file: bool) -> bool {
        self.size.stored >= ROUND_STORED_BYTES
            || self.size.decoded >= self.most_decoded
            || (!same_file && self.has_enough_files())
    }

    fn has_enough_files(&self) -> bool {
        let files = self.round.iter().map(|(_, selection)| &selection.object);
        let open = files.filter(|file| file.size > SMALL_FILE_BYTES);
        self.round.len() >= ROUND_FILES || open.count() >= self.most_files
    }

    fn take(&mut self) -> Option<Tagged<T, F>> {
        self.size = Size::default();
        Some(std::mem::take(&mut self.round)).filter(|round| !round.is_empty())
    }
}
