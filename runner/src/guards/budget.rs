//! Money that runs in any process share. It is counted in millionths of a dollar, so sums are exact.

use std::sync::Arc;

use sandlease_sandbox_core::{Documents, LeaseStore, StoreLock, Table, random_id};
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result};

const BUDGETS: Table<Stored> = Table::new("budget");
const MAX_NAME_BYTES: usize = 253;
const MAX_USD: f64 = 1e9;
/// So that a run whose cost is lost takes a part of the budget with it, not all.
const DEFAULT_SHARES: u64 = 4;

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
struct Stored {
    name: String,
    limit: u64,
    per_run: Option<u64>,
    spent: u64,
    holds: Vec<Hold>,
}

#[derive(Clone, Deserialize, PartialEq, Serialize)]
struct Hold {
    id: String,
    amount: u64,
    /// Whether its agent may have spent anything.
    is_started: bool,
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
    /// What a run with no cap of its own reserves.
    pub per_run_usd: f64,
    /// What ended runs have booked.
    pub spent_usd: f64,
    /// What active runs may still spend.
    pub reserved_usd: f64,
    /// What is left for new runs.
    pub available_usd: f64,
}

impl Stored {
    fn reserved(&self) -> u64 {
        self.holds.iter().map(|hold| hold.amount).sum()
    }

    fn available(&self) -> u64 {
        self.limit.saturating_sub(self.spent).saturating_sub(self.reserved())
    }

    fn per_run(&self) -> u64 {
        self.per_run.unwrap_or(self.limit.div_ceil(DEFAULT_SHARES))
    }

    fn view(&self) -> Budget {
        Budget {
            name: self.name.clone(),
            limit_usd: usd(self.limit),
            per_run_usd: usd(self.per_run()),
            spent_usd: usd(self.spent),
            reserved_usd: usd(self.reserved()),
            available_usd: usd(self.available()),
        }
    }

    /// Ends a hold. Without a cost, one that was started is spent whole.
    fn book(&mut self, id: &str, cost: Option<u64>) {
        if let Some(at) = self.holds.iter().position(|hold| hold.id == id) {
            let hold = self.holds.remove(at);
            let unknown = if hold.is_started { hold.amount } else { 0 };
            self.spent = self.spent.saturating_add(cost.unwrap_or(unknown));
        }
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

    /// Makes a budget, or changes its limit. What was spent stays spent. `per_run_usd` is what a
    /// run with no cap of its own reserves: as before, or at first a quarter of the limit.
    ///
    /// # Errors
    ///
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
        let own_name = name.to_owned();
        self.change(name, move |budget| {
            let budget = budget.get_or_insert_default();
            (budget.name, budget.limit) = (own_name, micros(limit_usd));
            budget.per_run = per_run_usd.map(micros).or(budget.per_run);
            Ok(budget.view())
        })
        .await
    }

    /// One budget.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if there is none.
    pub async fn get(&self, name: &str) -> Result<Budget> {
        Ok(self.load(name).await?.0.ok_or_else(|| missing(name))?.view())
    }

    /// Every budget, by name.
    ///
    /// # Errors
    ///
    /// If the store cannot be read.
    pub async fn list(&self) -> Result<Vec<Budget>> {
        let mut budgets = Vec::new();
        for stored in self.0.read(|it| BUDGETS.scan(it, "")).await? {
            budgets.push(self.get(&stored.name).await?);
        }
        Ok(budgets)
    }

    /// Sets aside `wanted_usd`, or the budget's share for a run, or else all that is left.
    ///
    /// # Errors
    ///
    /// [`BudgetSpent`](ErrorKind::BudgetSpent) if nothing is, and as [`get`](Self::get).
    pub async fn reserve(&self, name: &str, wanted_usd: Option<f64>) -> Result<Reservation> {
        let (id, missing) = (random_id()?, missing(name));
        let lock = self.0.try_lock(&lock_name(&id)).await?;
        let hold_id = id.clone();
        let amount = self.change(name, move |budget| {
            let budget = budget.as_mut().ok_or(missing)?;
            let amount = wanted_usd.map_or(budget.per_run(), micros).max(1).min(budget.available());
            if amount == 0 {
                let Budget { name, limit_usd, spent_usd, reserved_usd, .. } = budget.view();
                let message = format!(
                    "budget {name:?} of ${limit_usd} has ${spent_usd} spent and ${reserved_usd} \
                     reserved; raise its limit"
                );
                return Err(Error::new(ErrorKind::BudgetSpent, message));
            }
            budget.holds.push(Hold { id: hold_id, amount, is_started: false });
            Ok(amount)
        });
        let amount = amount.await?;
        Ok(Reservation { budgets: self.clone(), name: name.to_owned(), id, amount, _lock: lock })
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

    /// Changes a budget in one step, after booking the holds of processes that have died.
    async fn change<T: Send + 'static>(
        &self,
        name: &str,
        change: impl FnOnce(&mut Option<Stored>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (dead, name) = (self.load(name).await?.1, name.to_owned());
        let work = move |documents: &mut dyn Documents| {
            let before = BUDGETS.get(documents, &name)?;
            let mut budget = before.clone();
            dead.iter().for_each(|id| budget.iter_mut().for_each(|budget| budget.book(id, None)));
            let changed = change(&mut budget);
            if let Some(budget) = budget.filter(|budget| Some(budget) != before.as_ref()) {
                BUDGETS.put(documents, &name, &budget)?;
            }
            Ok(changed)
        };
        self.0.write(work).await?
    }
}

/// A part of a budget, set aside for one run. If it is dropped or its process dies, the budget's
/// next reader books it as of unknown cost.
#[derive(Debug)]
#[must_use = "book it with what the run cost"]
pub struct Reservation {
    budgets: Budgets,
    name: String,
    id: String,
    amount: u64,
    _lock: Option<StoreLock>,
}

impl Reservation {
    /// The most that the run may spend.
    pub fn usd(&self) -> f64 {
        usd(self.amount)
    }

    /// Records that spending may begin. Until then, an unknown cost is none.
    ///
    /// # Errors
    ///
    /// If the store cannot be written.
    pub async fn start(&self) -> Result<()> {
        let id = self.id.clone();
        let start = move |budget: &mut Option<Stored>| {
            let holds = budget.iter_mut().flat_map(|budget| &mut budget.holds);
            holds.filter(|hold| hold.id == id).for_each(|hold| hold.is_started = true);
            Ok(())
        };
        self.budgets.change(&self.name, start).await
    }

    /// Books what the run cost, or with `None` the whole reservation, and frees the rest.
    ///
    /// # Errors
    ///
    /// If the store cannot be written. It is then booked later, as of unknown cost.
    pub async fn book(self, cost_usd: Option<f64>) -> Result<()> {
        let (id, cost) = (self.id.clone(), cost_usd.filter(|usd| *usd >= 0.0).map(micros));
        let book = move |budget: &mut Option<Stored>| {
            budget.iter_mut().for_each(|budget| budget.book(&id, cost));
            Ok(())
        };
        self.budgets.change(&self.name, book).await
    }
}

fn missing(name: &str) -> Error {
    let name: String = name.chars().take(MAX_NAME_BYTES).collect();
    Error::new(
        ErrorKind::NotFound,
        format!("there is no budget {name:?}; set a limit for it first"),
    )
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
