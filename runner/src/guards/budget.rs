//! Money that runs in any process share. It is counted in millionths of a dollar, so sums are exact.

use std::sync::Arc;

use sandlease_gate::{Account, Quote, Usage};
use sandlease_sandbox_core::{
    self as core, Documents, LeaseStore, StoreLock, Table, async_trait, random_id,
};
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result, Task};

const BUDGETS: Table<Stored> = Table::new("budget");
/// What was booked for each reservation whose id is a run's, after this prefix.
const RUN_COSTS: Table<u64> = Table::new("run cost");
const RUN_PREFIX: &str = "run ";
const MAX_NAME_BYTES: usize = 253;
const MAX_USD: f64 = 1e9;
/// So that an unmetered run whose cost is lost takes a part of the budget with it, not all.
const DEFAULT_SHARES: u64 = 4;

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
struct Stored {
    name: String,
    limit: u64,
    per_run: Option<u64>,
    spent: u64,
    #[serde(default)]
    unconfirmed: u64,
    holds: Vec<Hold>,
    /// What this change has booked, by reservation.
    #[serde(skip)]
    booked: Vec<(String, u64)>,
}

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
struct Hold {
    id: String,
    /// Which of a meter's calls it is for.
    #[serde(default)]
    call: u64,
    amount: u64,
    /// Whether its agent may have spent anything.
    is_started: bool,
    /// What to book if its holder dies, in place of the whole amount.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    estimate: Option<u64>,
    /// How far that estimate may fall short.
    #[serde(default)]
    unconfirmed: u64,
}

/// A budget as it stands.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Budget {
    /// Its name.
    #[serde(rename = "id")]
    pub name: String,
    /// The most that its runs may spend in all.
    pub limit_usd: f64,
    /// The cap of a run that has none of its own.
    pub per_run_usd: f64,
    /// What has been booked.
    pub spent_usd: f64,
    /// How much more the API may have billed for calls that were cut. It counts against the limit.
    pub unconfirmed_usd: f64,
    /// What is set aside for the calls under way.
    pub reserved_usd: f64,
    /// What is left beside that.
    pub available_usd: f64,
    #[serde(skip)]
    pub(crate) has_per_run: bool,
}

impl Budget {
    pub(crate) fn left_usd(&self) -> f64 {
        usd(micros(self.limit_usd - self.spent_usd - self.unconfirmed_usd))
    }
}

impl Stored {
    fn reserved(&self) -> u64 {
        self.holds.iter().map(|hold| hold.amount).sum()
    }

    fn left(&self) -> u64 {
        self.limit.saturating_sub(self.spent).saturating_sub(self.unconfirmed)
    }

    fn available(&self) -> u64 {
        self.left().saturating_sub(self.reserved())
    }

    fn spent_error(&self) -> Error {
        let Budget { name, limit_usd, spent_usd, reserved_usd, .. } = self.view();
        let unconfirmed = match self.unconfirmed {
            0 => String::new(),
            micros => format!(", up to ${} more on cut replies,", usd(micros)),
        };
        let message = format!(
            "budget {name:?} of ${limit_usd} has ${spent_usd} spent{unconfirmed} and \
             ${reserved_usd} reserved; raise its limit"
        );
        Error::new(ErrorKind::BudgetSpent, message).with_remedy(crate::Remedy::SetBudget)
    }

    fn view(&self) -> Budget {
        Budget {
            name: self.name.clone(),
            limit_usd: usd(self.limit),
            per_run_usd: self.per_run.map_or(usd(self.limit).min(Task::DEFAULT_CAP_USD), usd),
            has_per_run: self.per_run.is_some(),
            spent_usd: usd(self.spent),
            unconfirmed_usd: usd(self.unconfirmed),
            reserved_usd: usd(self.reserved()),
            available_usd: usd(self.available()),
        }
    }

    /// Ends a hold. Without a cost, one that was started is spent by its estimate, or whole.
    fn book(&mut self, id: &str, cost: Option<u64>) {
        if let Some(at) = self.holds.iter().position(|hold| hold.id == id) {
            let hold = self.holds.remove(at);
            let unknown = if hold.is_started { hold.estimate.unwrap_or(hold.amount) } else { 0 };
            self.spend(id, cost.unwrap_or(unknown), hold.unconfirmed);
        }
    }

    fn spend(&mut self, id: &str, cost: u64, unconfirmed: u64) {
        self.spent = self.spent.saturating_add(cost);
        self.unconfirmed = self.unconfirmed.saturating_add(unconfirmed);
        self.booked.push((id.to_owned(), cost));
    }
}

/// The named budgets of a lease store.
#[derive(Clone, Debug)]
pub struct Budgets(Arc<dyn LeaseStore>);

impl Budgets {
    /// The budgets kept in `store`.
    pub fn new(store: Arc<dyn LeaseStore>) -> Self {
        Self(store)
    }

    /// Makes a budget, or changes its limit. What was spent stays spent. `per_run_usd` is the cap
    /// of a run that has none of its own: as before, or at first none.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a name outside 1 to 253 bytes, or an amount
    /// outside 0 to a billion.
    pub async fn set(
        &self,
        name: &str,
        limit_usd: f64,
        per_run_usd: Option<f64>,
    ) -> Result<Budget> {
        let amounts_fit = (0.0..=MAX_USD).contains(&limit_usd)
            && per_run_usd.is_none_or(|usd| usd > 0.0 && usd <= MAX_USD);
        if !amounts_fit || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            let message =
                "a budget needs a name of up to 253 bytes, and dollars from 0 to a billion";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let new = Stored { name: name.to_owned(), ..Stored::default() };
        let set = move |budget: &mut Stored| {
            budget.limit = micros(limit_usd);
            budget.per_run = per_run_usd.map(micros).or(budget.per_run);
            Ok(budget.view())
        };
        self.change(name, Some(new), set).await
    }

    /// One budget.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if there is none.
    pub async fn get(&self, name: &str) -> Result<Budget> {
        Ok(self.load(name).await?.0.ok_or_else(|| missing(name))?.view())
    }

    /// Every budget, by name.
    ///
    /// # Errors
    /// If the store cannot be read.
    pub async fn list(&self) -> Result<Vec<Budget>> {
        let mut budgets = Vec::new();
        for stored in self.0.read(|it| BUDGETS.scan(it, "")).await? {
            budgets.push(self.get(&stored.name).await?);
        }
        Ok(budgets)
    }

    /// The budget as a [`Meter`](sandlease_gate::Meter)'s account, which books call by call.
    ///
    /// # Errors
    /// [`BudgetSpent`](ErrorKind::BudgetSpent) if it is spent, and as [`get`](Self::get).
    pub async fn account(&self, name: &str) -> Result<Arc<dyn Account>> {
        self.account_of(name, None).await
    }

    /// With the id of a run that is never taken up again, [`spent_by`](Self::spent_by) knows its sum.
    pub(crate) async fn account_of(
        &self,
        name: &str,
        run: Option<&str>,
    ) -> Result<Arc<dyn Account>> {
        let budget = self.load(name).await?.0.ok_or_else(|| missing(name))?;
        if budget.left() == 0 {
            return Err(budget.spent_error());
        }
        let id = run.map_or_else(random_id, |run| Ok(RUN_PREFIX.to_owned() + run))?;
        Ok(Arc::new(self.empty_reservation(name, id).await?))
    }

    pub(crate) async fn spent_by(&self, name: &str, run: &str) -> Result<Option<f64>> {
        self.change(name, None, |_| Ok(())).await?;
        let id = RUN_PREFIX.to_owned() + run;
        Ok(self.0.read(move |it| RUN_COSTS.get(it, &id)).await?.map(usd))
    }

    /// For a run with no meter: sets aside `wanted_usd`, or the budget's cap for a run, or a quarter
    /// of its limit. If less is left, it sets that aside.
    pub(crate) async fn reserve(&self, name: &str, wanted_usd: Option<f64>) -> Result<Reservation> {
        let empty = self.empty_reservation(name, random_id()?).await?;
        let id = empty.id.clone();
        let reserve = move |budget: &mut Stored| {
            let share = budget.per_run.unwrap_or(budget.limit.div_ceil(DEFAULT_SHARES));
            let amount = wanted_usd.map_or(share, micros).max(1).min(budget.available());
            if amount == 0 {
                return Err(budget.spent_error());
            }
            budget.holds.push(Hold { id, amount, ..Hold::default() });
            Ok(amount)
        };
        Ok(Reservation { amount: self.change(name, None, reserve).await?, ..empty })
    }

    async fn empty_reservation(&self, name: &str, id: String) -> Result<Reservation> {
        let (budgets, name) = (self.clone(), name.to_owned());
        let _lock = self.0.try_lock(&lock_name(&id)).await?;
        Ok(Reservation { budgets, name, id, amount: 0, _lock })
    }

    /// A budget with the holds of processes that have died booked, and the ids of those holds.
    async fn load(&self, name: &str) -> Result<(Option<Stored>, Vec<String>)> {
        let read = || {
            let name = name.to_owned();
            self.0.read(move |it| BUDGETS.get(it, &name))
        };
        let mut dead = Vec::new();
        for hold in read().await?.into_iter().flat_map(|budget| budget.holds) {
            dead.extend(self.0.try_lock(&lock_name(&hold.id)).await?.map(|_| hold.id));
        }
        // Read again: a holder may have booked its cost before it let go.
        let mut budget = read().await?;
        dead.iter().for_each(|id| budget.iter_mut().for_each(|budget| budget.book(id, None)));
        Ok((budget, dead))
    }

    /// Changes a budget, or else `new`, in one step, after booking the holds of processes that have
    /// died.
    async fn change<T: Send + 'static>(
        &self,
        name: &str,
        new: Option<Stored>,
        change: impl FnOnce(&mut Stored) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (dead, name) = (self.load(name).await?.1, name.to_owned());
        let work = move |documents: &mut dyn Documents| {
            let before = BUDGETS.get(documents, &name)?;
            let Some(mut budget) = before.clone().or(new) else { return Ok(Err(missing(&name))) };
            dead.iter().for_each(|id| budget.book(id, None));
            let changed = change(&mut budget);
            for (id, cost) in budget.booked.drain(..).filter(|it| it.0.starts_with(RUN_PREFIX)) {
                let total = RUN_COSTS.get(documents, &id)?.unwrap_or(0).saturating_add(cost);
                RUN_COSTS.put(documents, &id, &total)?;
            }
            if before.as_ref() != Some(&budget) {
                BUDGETS.put(documents, &name, &budget)?;
            }
            Ok(changed)
        };
        self.0.write(work).await?
    }
}

/// A part of a budget, set aside for one run, or as an [`Account`] for each of a meter's calls. If
/// it is dropped or its process dies, the budget's next reader books it as of unknown cost.
#[derive(Debug)]
#[must_use = "book it with what the run cost"]
pub(crate) struct Reservation {
    budgets: Budgets,
    name: String,
    id: String,
    amount: u64,
    _lock: Option<StoreLock>,
}

impl Reservation {
    /// The most that the run may spend.
    pub(crate) fn usd(&self) -> f64 {
        usd(self.amount)
    }

    /// Records that spending may begin. Until then, an unknown cost is none.
    pub(crate) async fn start(&self) -> Result<()> {
        let start = |budget: &mut Stored, at: Option<usize>| {
            at.into_iter().for_each(|at| budget.holds[at].is_started = true);
            Ok(())
        };
        self.change(0, start).await
    }

    /// Books what the run cost, or with `None` the whole reservation, and frees the rest.
    pub(crate) async fn book(self, cost_usd: Option<f64>) -> Result<()> {
        let (id, cost) = (self.id.clone(), cost_usd.filter(|usd| *usd >= 0.0).map(micros));
        let book = move |budget: &mut Stored, _| {
            budget.book(&id, cost);
            Ok(())
        };
        self.change(0, book).await
    }

    fn hold(&self, quote: Quote) -> Hold {
        Hold {
            id: self.id.clone(),
            call: quote.call,
            amount: micros(quote.worst_usd),
            is_started: true,
            estimate: Some(micros(quote.likely_usd)),
            unconfirmed: micros(quote.unconfirmed_usd),
        }
    }

    /// `change` also gets the place of this call's hold, if it has one.
    async fn change<T: Send + 'static>(
        &self,
        call: u64,
        change: impl FnOnce(&mut Stored, Option<usize>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let id = self.id.clone();
        let change = move |budget: &mut Stored| {
            change(budget, budget.holds.iter().position(|it| it.id == id && it.call == call))
        };
        self.budgets.change(&self.name, None, change).await
    }
}

fn for_meter(error: Error) -> core::Error {
    let is_spent = error.kind() == ErrorKind::BudgetSpent;
    let kind = if is_spent { core::ErrorKind::Denied } else { core::ErrorKind::Storage };
    core::Error::new(kind, error.to_string())
}

#[async_trait]
impl Account for Reservation {
    async fn reserve(&self, quote: Quote) -> core::Result<bool> {
        let hold = self.hold(quote);
        let reserve = move |budget: &mut Stored, _| {
            if budget.left() == 0 {
                return Err(budget.spent_error());
            }
            let fits = quote.may_start(usd(budget.left()), usd(budget.reserved()));
            budget.holds.extend(fits.then_some(hold));
            Ok(fits)
        };
        self.change(quote.call, reserve).await.map_err(for_meter)
    }

    async fn renew(&self, quote: Quote) -> core::Result<bool> {
        let hold = self.hold(quote);
        let renew = move |budget: &mut Stored, at: Option<usize>| {
            let (left, reserved) = (usd(budget.left()), budget.reserved());
            let Some(held) = at.and_then(|at| budget.holds.get_mut(at)) else { return Ok(false) };
            // Rounded as the hold was, so that an unchanged quote is no rise.
            let fits = hold.amount == held.amount
                || quote.may_go_on(usd(held.amount), left, usd(reserved - held.amount));
            if fits {
                *held = hold;
            }
            Ok(fits)
        };
        self.change(quote.call, renew).await.map_err(for_meter)
    }

    async fn commit(&self, call: u64, usage: &Usage) -> core::Result<()> {
        let (cost, unconfirmed) = (micros(usage.cost_usd), micros(usage.unconfirmed_usd));
        let id = self.id.clone();
        let commit = move |budget: &mut Stored, at: Option<usize>| {
            at.map(|at| budget.holds.remove(at));
            budget.spend(&id, cost, unconfirmed);
            Ok(())
        };
        self.change(call, commit).await.map_err(for_meter)
    }
}

pub(crate) fn forget_run(documents: &mut dyn Documents, run: &str) -> core::Result<()> {
    RUN_COSTS.remove(documents, &(RUN_PREFIX.to_owned() + run))
}

fn missing(name: &str) -> Error {
    let name: String = name.chars().take(MAX_NAME_BYTES).collect();
    let message = format!("there is no budget {name:?}; set a limit for it first");
    Error::new(ErrorKind::NotFound, message).with_remedy(crate::Remedy::SetBudget)
}

fn lock_name(id: &str) -> String {
    format!("reservation\0{id}")
}

fn micros(usd: f64) -> u64 {
    (usd * 1e6).round() as u64
}

fn usd(micros: u64) -> f64 {
    micros as f64 / 1e6
}

#[cfg(test)]
mod tests {
    use sandlease_sandbox_core::MemoryStore;

    use super::*;

    #[tokio::test]
    async fn a_budget_books_the_cost_or_else_the_reservation_and_refuses_until_raised() {
        let budgets = Budgets::new(Arc::new(MemoryStore::new().unwrap()));
        assert_eq!(budgets.reserve("b", None).await.unwrap_err().kind(), ErrorKind::NotFound);
        budgets.set("b", 4.0, None).await.unwrap();
        let started = async |usd| {
            let reservation = budgets.reserve("b", usd).await.unwrap();
            reservation.start().await.map(|()| reservation).unwrap()
        };
        drop(budgets.reserve("b", Some(4.0)).await.unwrap());
        started(None).await.book(Some(0.25)).await.unwrap();
        started(None).await.book(None).await.unwrap();
        drop(started(Some(2.0)).await);
        let last = started(Some(9.0)).await;
        assert_eq!((last.usd(), budgets.get("b").await.unwrap().spent_usd), (0.75, 3.25));
        assert_eq!(budgets.reserve("b", None).await.unwrap_err().kind(), ErrorKind::BudgetSpent);
        last.book(Some(1.0)).await.unwrap();
        assert_eq!(budgets.reserve("b", None).await.unwrap_err().kind(), ErrorKind::BudgetSpent);
        assert_eq!(budgets.set("b", 5.0, None).await.unwrap().available_usd, 0.75);
    }
}
