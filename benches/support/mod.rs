//! What the benchmarks share: choosing cases, timing them and printing them.

// Each benchmark uses a part of this.
#![allow(dead_code)]

use std::convert::Infallible;
use std::fmt::Display;
use std::time::{Duration, Instant};

/// The cases named on the command line, by substring or by a pattern with `*`. None means all.
pub struct Cases(Vec<glob::Pattern>);

impl Cases {
    pub fn from_arguments() -> Self {
        // Cargo adds `--bench`.
        Self::new(std::env::args().skip(1).filter(|w| !w.starts_with("--")))
    }

    pub fn new(words: impl IntoIterator<Item = String>) -> Self {
        let pattern = |word: String| match word.contains('*') {
            true => glob::Pattern::new(&word),
            false => glob::Pattern::new(&format!("*{word}*")),
        };
        Self(
            words
                .into_iter()
                .map(|w| pattern(w).expect("a case pattern"))
                .collect(),
        )
    }

    pub fn wants(&self, case: &str) -> bool {
        self.0.is_empty() || self.0.iter().any(|pattern| pattern.matches(case))
    }
}

/// The median wall-clock time of `work` after a warm-up: of 5 runs, or more if they are short.
/// `work` must wait for the device. Dropping its output is not timed.
pub fn median_ms<T>(mut work: impl FnMut() -> T) -> f64 {
    let Ok(ms) = try_median_ms(|| Ok::<_, Infallible>(()), |()| Ok(work()));
    ms
}

/// [`median_ms`] for work that may fail, with an input whose making is not timed.
pub fn try_median_ms<I, T, E>(
    mut prepare: impl FnMut() -> Result<I, E>,
    mut work: impl FnMut(I) -> Result<T, E>,
) -> Result<f64, E> {
    const ENOUGH: Duration = Duration::from_millis(10);
    work(prepare()?)?;
    let mut times = Vec::new();
    while times.len() < 5 || times.iter().sum::<Duration>() < ENOUGH {
        let input = prepare()?;
        let start = Instant::now();
        let _output = work(input)?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64() * 1e3)
}

/// Prints a case's line: its name, its time and a remark, between tabs.
pub fn print_case(case: &str, ms: f64, remark: impl Display) {
    println!("{case}\t{ms:.4}\t{remark}");
}
