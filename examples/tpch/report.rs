//! Checks the passes' results against one another, and prints their times side by side.

use std::collections::BTreeSet;

use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use itertools::izip;

use crate::queries::Outcome;
use crate::timing::Timing;
use crate::{Pass, answers};

pub struct Report {
    /// Those of the queries that are run.
    pub numbers: Vec<usize>,
    /// Whether the data is of the scale that the official answers are for.
    pub has_answers: bool,
    pub passes: Vec<(Pass, Vec<Timing>)>,
}

impl Report {
    /// Fails unless the results are those of the first pass, and the official ones.
    pub fn add(&mut self, pass: Pass, timings: Vec<Timing>) -> Result<()> {
        let expected = self.passes.first().map_or(&timings, |(_, first)| first);
        for (number, ours, expected) in izip!(&self.numbers, &timings, expected) {
            if !ours.median.has_same_rows(&expected.median) {
                return exec_err!("query {number} does not give the same result in every way");
            }
            if self.has_answers && !answers::is_official(*number, &ours.median.rows) {
                return exec_err!("query {number} does not give the official answer");
            }
        }
        self.passes.push((pass, timings));
        Ok(())
    }

    pub fn pages_on_host(&self) -> usize {
        self.outcomes().map(|run| run.pages_on_host).sum()
    }

    pub fn print_plans(&self) {
        for plan in self.outcomes().filter_map(|run| run.plan.as_deref()) {
            let plan = DisplayableExecutionPlan::with_metrics(plan);
            println!("{}", plan.indent(false));
        }
    }

    pub fn print(&self) {
        println!("                            from files          resident");
        println!("query     off ms  first ms        ms  gain        ms  gain  ran on");
        for (index, number) in self.numbers.iter().enumerate() {
            let of = |pass| self.timing(pass, index);
            let last = of(Pass::Files).or(of(Pass::Resident));
            let place = last.map_or("", |timing| timing.median.place());
            print_row(&number.to_string(), self.times(index), place);
        }
        print_row("all", self.totals(), "\n");

        if let [(Pass::Off, _), _, ..] = self.passes[..] {
            println!("Every result equals stock DataFusion's.");
        }
        if self.has_answers {
            println!("Every result equals the official answer.");
        }
        let on_device: usize = self.outcomes().map(|run| run.pages_on_device).sum();
        let on_host = self.pages_on_host();
        println!("pages_decoded_on_device={on_device} pages_decoded_on_host={on_host}");
        let reasons = (self.outcomes())
            .flat_map(|run| run.scans_on_host.iter().chain(&run.operators_on_host));
        for reason in reasons.collect::<BTreeSet<_>>() {
            println!("On the host: {reason}");
        }
    }

    /// A line for each column that was timed.
    pub fn sums(&self, scale: f64) -> String {
        let ours = env!("CARGO_PKG_NAME");
        let engines = ["stock DataFusion", ours, ours, ours];
        let sums = izip!(
            ["off", "first", "files", "resident"],
            self.totals(),
            engines
        );
        sums.filter(|(_, ms, _)| *ms > 0.0)
            .map(|(case, ms, engine)| format!("tpch/sf{scale}/{case}\t{ms:.0}\t{engine}\n"))
            .collect()
    }

    /// One query's columns, in ms.
    fn times(&self, index: usize) -> [f64; 4] {
        let median = |pass| self.timing(pass, index).map(|timing| timing.median.time);
        let times = [
            median(Pass::Off),
            self.timing(Pass::Files, index).map(|timing| timing.first),
            median(Pass::Files),
            median(Pass::Resident),
        ];
        times.map(|time| time.unwrap_or_default().as_secs_f64() * 1e3)
    }

    fn totals(&self) -> [f64; 4] {
        let rows = || (0..self.numbers.len()).map(|index| self.times(index));
        std::array::from_fn(|column| rows().map(|times| times[column]).sum())
    }

    fn timing(&self, pass: Pass, index: usize) -> Option<&Timing> {
        let (_, timings) = self.passes.iter().find(|(known, _)| *known == pass)?;
        timings.get(index)
    }

    /// Those of the passes that may use the GPU.
    fn outcomes(&self) -> impl Iterator<Item = &Outcome> {
        let passes = self.passes.iter().filter(|(pass, _)| *pass != Pass::Off);
        passes.flat_map(|(_, timings)| timings.iter().map(|timing| &timing.median))
    }
}

/// A time of zero was not taken.
fn print_row(name: &str, times: [f64; 4], place: &str) {
    let gain = |ms: f64| match times[0] * ms {
        0.0 => "-".into(),
        _ => format!("{:.1}x", times[0] / ms),
    };
    let (files_gain, resident_gain) = (gain(times[2]), gain(times[3]));
    let [off, first, files, resident] = times.map(|ms| match ms {
        0.0 => "-".into(),
        _ => format!("{ms:.1}"),
    });
    println!(
        "{name:>5} {off:>10} {first:>9} {files:>9} {files_gain:>5} {resident:>9} {resident_gain:>5}  {place}"
    );
}
