//! One run: prepare, agent or command, save, check, review, deliver.

mod billing;
mod cancel;
mod converse;
mod deliver;
mod environment;
pub(crate) mod events;
pub mod failure;
mod full_disk;
mod handle;
mod job;
mod kept;
mod observed;
mod pipeline;
mod preparation;
mod prepare;
mod prompt;
mod recover;
mod report;
mod resume;
mod runner;
mod secret_search;
mod spec;
mod step;
mod steps;
mod task;

pub use self::cancel::Canceller;
pub use self::environment::{command_with_env, quoted};
pub use self::events::RunEvent;
use self::failure::{
    CHECK_FAILED, COMMAND_FAILED, CONFLICT, INCOMPLETE, LIMIT, PREPARE_FAILED, SETUP_FAILED,
};
pub use self::handle::Run;
pub use self::job::Job;
use self::kept::Stage;
pub use self::observed::Observed;
use self::pipeline::Pipeline;
pub use self::report::Report;
pub use self::runner::{Drained, Runner};
pub use self::spec::RunSpec;
pub use self::step::{Step, StepOutput};
pub(crate) use self::step::{exit_code, was_terminated};
pub use self::task::Task;
pub(crate) use self::task::Work;
