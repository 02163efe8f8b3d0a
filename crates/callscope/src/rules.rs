//! Probes as rules for the call tree: those of a filter, and those that a trace defers.

use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail};
use callscope_model::Start;
use callscope_probe::{Position, RecordedCall, Spec, Split};
use callscope_tree::{Condition, Filter, Rule, Values};

/// The rule that picks the calls which a probe stands for.
pub fn rule(spec: &Spec) -> Result<Rule> {
    let (place, condition) = spec.as_filter().map_err(|why| anyhow!("'{spec}': {why}"))?;
    let condition = condition.map(|condition| Condition {
        needs_result: condition.needs_result() || spec.position == Position::Return,
        holds: Box::new(move |&Values { args, shapes, result, duration, comm }: &Values| {
            condition.holds(&RecordedCall { args, shapes, result, duration, comm })
        }),
    });
    Ok(Rule { matches: Box::new(move |function| place.matches(function)), condition })
}

/// Fails if any of an option's rules has to wait for the end of a call.
pub fn tested_on_entry(rules: Vec<Rc<Rule>>, option: &str) -> Result<Vec<Rc<Rule>>> {
    if rules.iter().flat_map(|rule| &rule.condition).any(|condition| condition.needs_result) {
        bail!("{option} is tested as a call begins, so it cannot use its result or duration");
    }
    Ok(rules)
}

/// The triggers and the other probes of a trace. Each list is empty unless some of it has a
/// condition that waits for the end of the call.
#[derive(Clone, Default)]
pub struct Deferred {
    pub triggers: Vec<String>,
    pub probes: Vec<String>,
}

impl Deferred {
    pub fn new(triggers: &[Spec], probes: &[Spec]) -> Deferred {
        let texts = |specs: &[Spec], split: fn(&Spec) -> Split| {
            if specs.iter().any(|spec| split(spec).deferred.reads_values()) {
                specs.iter().filter(|spec| spec.is_call()).map(Spec::to_string).collect()
            } else {
                Vec::new()
            }
        };
        Deferred {
            triggers: texts(triggers, Spec::split_trigger),
            probes: texts(probes, Spec::split_probe),
        }
    }

    pub fn of_recording(start: &Start) -> Deferred {
        Deferred {
            triggers: start.deferred_triggers.clone(),
            probes: start.deferred_probes.clone(),
        }
    }

    /// The filter that tests those conditions, and nothing else.
    pub fn filter(&self) -> Result<Filter> {
        let rules = |texts: &[String], split: fn(&Spec) -> Split| -> Result<Vec<Rc<Rule>>> {
            let rule_of = |text: &String| {
                let spec =
                    Spec::parse(text).context("a probe of the recording is not understood")?;
                rule(&split(&spec).deferred).map(Rc::new)
            };
            texts.iter().map(rule_of).collect()
        };
        Ok(Filter {
            deferred_triggers: rules(&self.triggers, Spec::split_trigger)?,
            deferred_probes: rules(&self.probes, Spec::split_probe)?,
            ..Filter::default()
        })
    }
}
