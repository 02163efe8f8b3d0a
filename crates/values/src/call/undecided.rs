//! C++ classes whose debug info does not say whether they are passed by hidden reference.
//!
//! Each way of passing them is a guess, which gives places to all of a function's values. Where its
//! parameters are seen rules guesses out, and a place is used if all the others agree on it.

use std::sync::Arc;

use callscope_model::{Aggregate, Location, Type, TypeId, TypeSource};

use crate::abi::{Locations, UNCERTAIN, unavailable};
use crate::types::{MAX_VISITS, size_of, strip};

/// Each class doubles the number of guesses.
const MAX_CLASSES: usize = 6;

/// Where the values of these types are. `locate` places them once the classes are decided, and
/// `fits` says whether what is known of the function allows those places.
pub(super) fn locate(
    types: &dyn TypeSource,
    values: impl Iterator<Item = TypeId>,
    locate: impl Fn(&dyn TypeSource) -> Locations,
    fits: impl Fn(&Locations) -> bool,
) -> Locations {
    let classes = undecided_classes(types, values);
    if classes.is_empty() {
        return locate(types);
    }
    if classes.len() > MAX_CLASSES {
        let count = locate(types).parameters.len();
        let unknown = unavailable(UNCERTAIN);
        return Locations { parameters: vec![unknown.clone(); count], result: unknown };
    }
    let guess = |by_reference| locate(&Guess { types, classes: &classes, by_reference });
    let mut guesses: Vec<Locations> = (0..1 << classes.len()).map(guess).collect();
    if guesses.iter().any(&fits) {
        guesses.retain(&fits);
    }
    let mut agreed = guesses.swap_remove(0);
    for other in &guesses {
        for (place, other_place) in agreed.parameters.iter_mut().zip(&other.parameters) {
            keep_if_equal(place, other_place);
        }
        keep_if_equal(&mut agreed.result, &other.result);
    }
    agreed
}

fn keep_if_equal(place: &mut Location, other: &Location) {
    if place != other {
        *place = unavailable(UNCERTAIN);
    }
}

/// The undecided classes among these types, their members and their elements.
fn undecided_classes(
    types: &dyn TypeSource,
    values: impl Iterator<Item = TypeId>,
) -> Vec<Aggregate> {
    let mut pending: Vec<TypeId> = values.collect();
    let mut classes = Vec::new();
    for _ in 0..MAX_VISITS {
        let Some(ty) = pending.pop() else { break };
        match &*strip(types, ty) {
            Type::Array { element, .. } if size_of(types, ty).is_some() => pending.push(*element),
            Type::Aggregate(class) if class.by_reference.is_none() => {
                pending.extend(class.members.iter().map(|member| member.ty));
                if class.may_pass_by_reference && !classes.contains(class) {
                    classes.push(class.clone());
                }
            }
            _ => {}
        }
    }
    classes
}

/// The same types, with some of the undecided classes passed by reference.
struct Guess<'a> {
    types: &'a dyn TypeSource,
    classes: &'a [Aggregate],
    /// A bit for each class.
    by_reference: u32,
}

impl TypeSource for Guess<'_> {
    fn get(&self, id: TypeId) -> Arc<Type> {
        let ty = self.types.get(id);
        if let Type::Aggregate(class) = &*ty
            && let Some(index) = self.classes.iter().position(|other| other == class)
            && self.by_reference >> index & 1 == 1
        {
            return Type::Aggregate(Aggregate { by_reference: Some(true), ..class.clone() }).into();
        }
        ty
    }

    fn peek(&self, id: TypeId) -> Arc<Type> {
        self.types.peek(id)
    }

    fn architecture(&self) -> callscope_model::Architecture {
        self.types.architecture()
    }

    fn find(&self, name: &str) -> Option<TypeId> {
        self.types.find(name)
    }
}
