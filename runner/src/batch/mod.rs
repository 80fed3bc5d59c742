//! Many tasks, each taken to a checked branch or to a record that says why not.

mod attempt;
mod finish;
mod list;
mod plan;
mod report;
mod schedule;
mod state;

use std::time::SystemTime;

use sandlease_sandbox_core::RunId;
use serde::Serialize;

use self::list::Listed;
pub use self::list::TaskList;
pub use self::plan::{BatchPlan, PlannedTask};
pub use self::report::{BatchReport, TaskReport};
use self::schedule::{Claim, Schedule};
use self::state::{AttemptState, BatchState, Delivery, Ledger, Stage, TaskState, VERSION};
use crate::{Canceller, RunEvent, RunRecord, Task};

/// A list of tasks, and how to work through it. Its progress is stored under its name, so
/// [running](crate::Runner::run_batch) it again goes on where it stopped.
#[derive(Clone, Debug, derive_setters::Setters)]
#[setters(prefix = "with_", into, strip_option)]
#[must_use]
pub struct Batch {
    #[setters(skip)]
    list: TaskList,
    #[setters(skip)]
    template: Task,
    /// Names it. By default the name comes from the workspace and the list's path, and a list that
    /// shares no task with the batch of that name gets the next one.
    name: Option<String>,
    /// Runs this many agents at once, of up to 1,000. By default it is one for each core, as far as
    /// each gets 2 GiB of the free memory.
    #[setters(into = false)]
    jobs: Option<u32>,
    /// Gives a task up to this many clean starts, of up to 100. The first to pass wins.
    #[setters(into = false)]
    attempts: u32,
    /// Puts each success on the branch `PREFIX/ID`. The tasks then start without uncommitted work.
    branches: Option<String>,
    /// Runs this with `sh` on the host once a task has ended, with its record as JSON on stdin.
    on_finish: Option<String>,
    /// Resumes the tasks that have failed.
    #[setters(bool, rename = "retry_failed")]
    retries_failed: bool,
    #[setters(skip)]
    canceller: Canceller,
}

impl Batch {
    /// Each task runs as `template` does, with its own prompt and keys.
    pub fn new(list: TaskList, template: Task) -> Self {
        let (name, jobs, branches, on_finish, retries_failed, canceller) = Default::default();
        Self {
            list,
            template,
            name,
            jobs,
            attempts: 1,
            branches,
            on_finish,
            retries_failed,
            canceller,
        }
    }

    /// A way to interrupt its runs and start no more. A [drain](crate::Runner::drain) is gentler.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }
}

/// Which attempt at which task of which batch a run is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Attempt {
    /// The batch's name.
    pub batch: String,
    /// The task's id.
    pub task: String,
    /// From 1. A resume has the number of the attempt that it goes on with.
    pub attempt: u32,
}

/// Something that happened in a batch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum BatchEvent<'a> {
    /// All its tasks are on record, and the first is about to start.
    Queued(&'a BatchPlan),
    /// A run has started, or has resumed an earlier one.
    Started {
        /// The run.
        run: &'a RunId,
        /// What it is for.
        attempt: &'a Attempt,
        /// Whether it goes on from an earlier run.
        is_resume: bool,
    },
    /// Something happened in a run.
    Run {
        /// The run.
        run: &'a RunId,
        /// What happened.
        event: &'a RunEvent,
    },
    /// A run has made a model call.
    Spent {
        /// The run.
        run: &'a RunId,
        /// What its agent has cost so far.
        cost_usd: f64,
    },
    /// A run has ended.
    Ended(&'a RunRecord),
    /// A task has its result, and any branch.
    Finished(&'a TaskReport),
    /// The command that follows a task has printed this. Escape it for a terminal.
    Printed(&'a str),
    /// A usage limit holds the batch up until then.
    Waiting(SystemTime),
}
