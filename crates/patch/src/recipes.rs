//! Decides what the stub of each point is to do.

use callscope_contract::{Awaiting, Demand, Gate, Hook, Recipe};
use callscope_keeper::protocol::Config;
use callscope_model::{FunctionId, Guard, Plan, Read, Role, Site, SiteId};
use callscope_sites::Point;
use rustc_hash::FxHashSet;

/// With this in place of their own plans, the sites that count share a stub.
static NO_READS: Plan = Plan { condition: None, reads: Vec::new(), keeps_arguments: false };

/// The recipes for the points of one object.
pub fn recipes(
    points: &[Point],
    Config { gated, counts, .. }: Config,
) -> Vec<(SiteId, Recipe<'_>)> {
    let triggers = points.iter().filter(|point| point.site.trigger);
    let triggers: FxHashSet<FunctionId> = triggers.filter_map(|it| it.site.function).collect();
    let mut recipes = Vec::with_capacity(points.len());
    for point in points {
        let site = &point.site;
        let plan = &site.capture.plan;
        let hook = hook_of(&site.role);
        if counts && hook.is_none() {
            recipes.push((site.id, counting(point)));
            continue;
        }
        let recipe = Recipe {
            plan,
            hook,
            gate: if gated && hook.is_none() { gate_of(site, &triggers) } else { Gate::Ignores },
            awaiting: awaiting_of(point),
            at_boundary: point.at_boundary,
            as_callee: point.as_callee,
            lands: site.role == Role::Landing,
            address: plan.reads.contains(&Read::Stack).then_some(point.address),
            case: point.case,
        };
        recipes.push((site.id, recipe));
    }
    recipes
}

fn counting(point: &Point) -> Recipe<'_> {
    let plan = &point.site.capture.plan;
    Recipe {
        hook: Some(Hook::Count),
        at_boundary: point.at_boundary,
        as_callee: point.as_callee,
        ..Recipe::recording(if plan.condition.is_some() { plan } else { &NO_READS })
    }
}

/// What a site does in place of writing a record.
pub fn hook_of(role: &Role) -> Option<Hook> {
    match role {
        Role::Loader => Some(Hook::Ask(Demand::Patches)),
        Role::Guard(guard) => Some(match *guard {
            Guard::Sandbox => Hook::Sandbox,
            Guard::Undumpable => Hook::Ask(Demand::Memory),
            Guard::Unmap => Hook::Unmap,
            Guard::UnmapRange => Hook::UnmapRange,
            Guard::UntracedClone(argument) => Hook::FollowChild(argument),
            Guard::TracesSelf => Hook::Ask(Demand::LeaveProcess),
            Guard::MovesThreadPointer(register) => Hook::CarryBlock(register),
            Guard::TracesOthers => Hook::Ask(Demand::LeaveAll),
        }),
        _ => None,
    }
}

fn gate_of(site: &Site, triggers: &FxHashSet<FunctionId>) -> Gate {
    // An interpreter has sites of its own for the frames that may be triggers.
    if site.capture.plan.walk().is_some() {
        return match site.role {
            Role::Entry if site.trigger => Gate::Opens,
            Role::Return if site.trigger => Gate::Closes,
            Role::Entry | Role::Return => Gate::Obeys,
            _ => Gate::Ignores,
        };
    }
    match site.role {
        Role::Entry | Role::LibraryCall | Role::LibraryEntry if site.trigger => Gate::Opens,
        Role::Return if site.function.is_some_and(|id| triggers.contains(&id)) => Gate::Closes,
        Role::Return => Gate::ClosesInnermost,
        Role::Landing => Gate::Lands,
        _ => Gate::Obeys,
    }
}

fn awaiting_of(point: &Point) -> Awaiting {
    match point.site.role {
        Role::Tail | Role::LibraryCall | Role::LibraryEntry => Awaiting::Begins,
        _ if point.only_if_awaited => Awaiting::Needed,
        Role::Return if point.at_boundary => Awaiting::Ends,
        _ => Awaiting::No,
    }
}
