//! What differs between two good runs, and so says nothing about a bad one.

use std::io;

use rustc_hash::{FxHashMap, FxHashSet};

use super::run::{Name, Names, Position, Run};
use super::{Change, Found, Part, Side, align};

/// A value that differs in one call of a function in this many may differ in any. That it does not
/// between two runs is then likely to be chance.
const CALLS_FOR_EACH_NOISY_ONE: u64 = 4;
/// How many calls are remembered one by one. Beyond that, a noisy value is noisy in every call.
const MAX_CALLS: usize = 1 << 21;

/// What is left out of a [`Comparison`](super::Comparison). The default is nothing.
#[derive(Default)]
pub struct Noise {
    /// By function of the good run: the calls of it in which a part differs.
    values: FxHashMap<(u32, Part), NoisyCalls>,
    /// By caller of the good run, which is `None` at the top: the functions that it calls or not.
    flow: FxHashMap<Option<u32>, FxHashSet<Name>>,
    /// Calls of the good run that the other good run did not make.
    unpaired: FxHashSet<Position>,
}

enum NoisyCalls {
    Some(FxHashSet<Position>),
    All,
}

impl Noise {
    /// It holds for comparisons of this `good` run only.
    pub fn between(good: &Run, also_good: &Run) -> io::Result<Noise> {
        let mut noise = Noise::default();
        let mut room = MAX_CALLS;
        let names = Names::of([good, also_good]);
        align::align([good, also_good], &names, &mut |found| match found.change {
            Change::Value { calls: [call, _], part } => {
                let noisy = noise.values.entry((found.function, part));
                let noisy = noisy.or_insert_with(|| NoisyCalls::Some(FxHashSet::default()));
                let NoisyCalls::Some(calls) = noisy else { return };
                let (_, all_calls) = good.functions[found.function as usize];
                if room == 0 || (calls.len() as u64 + 1) * CALLS_FOR_EACH_NOISY_ONE > all_calls {
                    *noisy = NoisyCalls::All;
                } else {
                    calls.insert(call);
                    room -= 1;
                }
            }
            Change::Only { side, call } => {
                let callees = noise.flow.entry(caller_of(&found)).or_default();
                let name = names.name(found.function);
                if !callees.contains(name) {
                    callees.insert(name.clone());
                }
                if side == Side::Good && room > 0 {
                    noise.unpaired.insert(call);
                    room -= 1;
                }
            }
        })?;
        Ok(noise)
    }

    pub(super) fn covers(&self, found: &Found<'_>, names: &Names<'_>) -> bool {
        // Nothing is known about what is usual inside a call that the other good run did not make.
        let is_unpaired = |call: &Position| self.unpaired.contains(call);
        if !self.unpaired.is_empty()
            && found.callers.iter().any(|caller| is_unpaired(&caller.calls[0]))
        {
            return true;
        }
        match found.change {
            Change::Value { calls: [call, _], part } => {
                is_unpaired(&call)
                    || match self.values.get(&(found.function, part)) {
                        Some(NoisyCalls::All) => true,
                        Some(NoisyCalls::Some(calls)) => calls.contains(&call),
                        None => false,
                    }
            }
            Change::Only { .. } => {
                let callees = self.flow.get(&caller_of(found));
                callees.is_some_and(|callees| callees.contains(names.name(found.function)))
            }
        }
    }
}

fn caller_of(found: &Found<'_>) -> Option<u32> {
    found.callers.last().map(|caller| caller.function)
}
