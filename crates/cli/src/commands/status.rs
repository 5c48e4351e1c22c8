use belay_server::jobs::watch::GetStatus;
use belay_supervisor::ledger::Quantity;
use belay_supervisor::text::counted;
use belay_supervisor::watch::{BudgetStatus, DeploymentStatus, Status, Unit};
use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;

use crate::context::Context;
use crate::failure::{Exit, Outcome};
use crate::out::{self, BAD, BOLD, DIM, HINT, PLAIN, WARN};
use crate::render;

/// Show stops, agents, tiers, running calls and what is left of each budget
#[derive(clap::Args)]
pub struct Args {
    /// Show the default budgets too, however little of them is used
    #[arg(long)]
    all: bool,
}

fn amount(budget: &BudgetStatus, amount: Decimal) -> String {
    match budget.unit {
        Unit::Money | Unit::Count => amount.to_string(),
        Unit::Bytes => render::bytes(amount.to_u64().unwrap_or(u64::MAX)),
        Unit::Seconds if amount < Decimal::from(60) => {
            format!("{}s", amount.round_dp(3).normalize())
        }
        Unit::Seconds => humantime::format_duration(std::time::Duration::from_secs(
            amount.to_u64().unwrap_or(u64::MAX),
        ))
        .to_string(),
    }
}

impl Args {
    fn print_deployment(&self, context: &Context, deployment: &DeploymentStatus) {
        let config = deployment.config.as_ref().map_or_else(
            || "your own `belay run` calls".to_owned(),
            |path| path.display().to_string(),
        );
        out::parts(&[
            (BOLD, &deployment.name),
            (DIM, &format!("  {config}, {}", counted(deployment.records, "record"))),
        ]);
        let agents = deployment.agents.iter().map(|agent| {
            let used = &agent.last_day;
            let did = [counted(used.count(Quantity::Calls), "call")]
                .into_iter()
                .chain(render::effects(used, 0))
                .collect::<Vec<_>>()
                .join(", ");
            let hold =
                agent.hold.as_ref().map_or_default(|why| format!("its effects are held: it {why}"));
            vec![
                (BOLD, agent.name.clone()),
                (PLAIN, format!("{} {}", agent.acting.tier, agent.acting.tier.title())),
                (PLAIN, format!("last 24 hours: {did}")),
                (BAD, hold),
            ]
        });
        out::table("  ", agents);
        for agent in &deployment.agents {
            super::evidence::print_caveats(context, "  ", &agent.acting.caveats);
        }
        let is_shown =
            |budget: &&BudgetStatus| self.all || !budget.is_default || budget.used > budget.left;
        let budgets: Vec<_> = deployment
            .budgets
            .iter()
            .filter(is_shown)
            .map(|budget| {
                let run = budget.run.as_ref().map_or_default(|run| format!(", in run {run}"));
                let style = if budget.left.is_zero() { BAD } else { PLAIN };
                vec![
                    (PLAIN, amount(budget, budget.used)),
                    (style, amount(budget, budget.left)),
                    (PLAIN, format!("{}{run}", budget.label)),
                ]
            })
            .chain(deployment.unmetered.iter().map(|label| {
                vec![(DIM, "-".to_owned()), (DIM, "-".to_owned()), (PLAIN, label.clone())]
            }))
            .collect();
        if !budgets.is_empty() {
            out::headed("    ", &["used", "left", "budget"], budgets);
        }
        for call in &deployment.running {
            out::parts(&[
                (WARN, "  running "),
                (PLAIN, &format!("{} {} {} in run {}", call.call, call.agent, call.tool, call.run)),
            ]);
        }
        if deployment.approvals > 0 {
            out::parts(&[
                (WARN, &format!("  {} open: ", counted(deployment.approvals, "approval"))),
                (HINT, &context.command("approvals")),
            ]);
        }
        if let Some((at, passed)) = deployment.drill {
            out::parts(&[
                if passed {
                    (DIM, "  last drill passed, at ")
                } else {
                    (BAD, "  last drill failed, at ")
                },
                (DIM, &render::time(at)),
            ]);
        }
    }

    fn print(&self, context: &Context, status: &Status) {
        let place = match &status.state {
            Some(folder) => format!("state in {}", folder.display()),
            None => "state on the server".to_owned(),
        };
        out::parts(&[(DIM, &place)]);
        for stop in &status.stops {
            super::resume::print_stop(context, "STOPPED ", stop);
        }
        for deployment in &status.deployments {
            out::blank();
            self.print_deployment(context, deployment);
            for work in status.unmerged.iter().filter(|work| work.deployment == deployment.name) {
                render::unmerged(context, "  unmerged: ", work);
            }
        }
        status.unreadable.iter().for_each(out::warn);
    }

    pub fn run(self, context: &Context) -> Outcome {
        let status = context.ask(GetStatus {})?;
        if context.json {
            out::json(&status)
        } else {
            self.print(context, &status)
        }
        Ok(if status.unreadable.is_empty() { Exit::Done } else { Exit::Partly })
    }
}
