use sandlease::runner::Budget;

use crate::args::{self, Global};
use crate::config;
use crate::failure::Outcome;
use crate::render::dollars;
use crate::terminal::print_table;

pub(crate) async fn budget(command: Option<args::Budget>, global: &Global) -> Outcome {
    let budgets = config::load_to_manage(global)?.open()?.budgets;
    let shown = match command {
        Some(args::Budget::Set { name, usd, per_run }) => {
            vec![budgets.set(&name, usd, per_run).await?]
        }
        Some(args::Budget::List) | None => budgets.list().await?,
    };
    let row = |it: &Budget| {
        let usd = |usd| dollars(Some(usd));
        let [limit, spent, per_run] = [it.limit_usd, it.spent_usd, it.per_run_usd].map(usd);
        let [cut, reserved, left] =
            [it.unconfirmed_usd, it.reserved_usd, it.available_usd].map(usd);
        [it.name.clone(), limit, spent, cut, reserved, left, per_run]
    };
    let header = ["BUDGET", "LIMIT", "SPENT", "UNCONFIRMED", "RESERVED", "AVAILABLE", "PER RUN"];
    global.report(&shown, || print_table(header, shown.iter().map(row)))
}
