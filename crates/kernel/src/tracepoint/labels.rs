//! The words that ftrace prints for a field, where the print format has to compute them.
//!
//! The tree shows these words. JSON keeps the field's own value.

use callscope_model::Shape;

use super::expression::Node;

/// Gives the value of one of the kernel's enumerators.
pub type Enumerator<'a> = &'a dyn Fn(&str) -> Option<u64>;

type Table = Vec<(u64, Box<str>)>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Labels {
    Choice(Table),
    Flags(Table),
    Ipv4,
    Ipv6,
}

impl Labels {
    /// Reads one argument of a print format, given its conversion from the letter on. Returns the
    /// field that it is about.
    pub fn parse<'a>(
        conversion: &str,
        argument: &'a str,
        enumerator: Enumerator<'_>,
    ) -> Option<(&'a str, Labels)> {
        match Node::parse(argument)? {
            Node::Field(name) if conversion.starts_with("pI4") => Some((name, Labels::Ipv4)),
            Node::Field(name) if conversion.starts_with("pI6") => Some((name, Labels::Ipv6)),
            node if conversion.starts_with('s') => of_node(&node, enumerator),
            _ => None,
        }
    }

    /// Adds what a later argument prints right after this one, as the `+` of the state `R+` is.
    pub fn extend(&mut self, suffix: Labels) {
        let (Labels::Flags(table), Labels::Flags(suffixes)) = (self, suffix) else { return };
        let when_clear = table.iter().find(|(bits, _)| *bits == 0).map(|(_, name)| name.clone());
        for (bits, suffix) in suffixes {
            if bits != 0 && table.iter().all(|(known, _)| known & bits == 0) {
                table.push((
                    bits,
                    format!("{}{suffix}", when_clear.as_deref().unwrap_or("")).into(),
                ));
            }
        }
    }

    /// For a field of `size` bytes. `None` if the labels cannot be true of such a field.
    pub fn shape(&self, size: u32, signed: bool) -> Option<Shape> {
        match (self, size) {
            (Labels::Ipv4, 4) => Some(Shape::Ipv4),
            (Labels::Ipv6, 16) => Some(Shape::Ipv6),
            (Labels::Choice(table), 1 | 2 | 4 | 8) => {
                Some(Shape::Enum { size: size as u8, signed, names: table[..].into() })
            }
            (Labels::Flags(table), 1 | 2 | 4 | 8) => {
                Some(Shape::Flags { size: size as u8, choice_mask: 0, names: table[..].into() })
            }
            _ => None,
        }
    }
}

fn of_node<'a>(node: &Node<'a>, enumerator: Enumerator<'_>) -> Option<(&'a str, Labels)> {
    match node {
        Node::Call("__print_symbolic" | "__print_symbolic_u64", arguments) => {
            let [Node::Field(name), entries @ ..] = &arguments[..] else { return None };
            Some((name, Labels::Choice(table(entries, enumerator)?)))
        }
        Node::Call("__print_flags" | "__print_flags_u64", arguments) => {
            let [value, _separator, entries @ ..] = &arguments[..] else { return None };
            Some((masked_field(value, enumerator)?.0, Labels::Flags(table(entries, enumerator)?)))
        }
        Node::Choice(parts) => {
            let [test, then, Node::Text(when_clear)] = &**parts else { return None };
            let (tested, mask) = masked_field(test, enumerator)?;
            if let Node::Text(when_set) = then {
                let is_flag = when_clear.is_empty() && mask.is_power_of_two();
                return is_flag.then(|| (tested, Labels::Flags(vec![(mask, (*when_set).into())])));
            }
            let (name, Labels::Flags(mut table)) = of_node(then, enumerator)? else { return None };
            if !when_clear.is_empty() {
                table.insert(0, (0, (*when_clear).into()));
            }
            (name == tested).then_some((name, Labels::Flags(table)))
        }
        _ => None,
    }
}

/// Reads `REC->name` or `REC->name & MASK`.
fn masked_field<'a>(node: &Node<'a>, enumerator: Enumerator<'_>) -> Option<(&'a str, u64)> {
    match node {
        Node::Field(name) => Some((name, u64::MAX)),
        Node::Binary("&", operands) => {
            let [Node::Field(name), mask] = &**operands else { return None };
            Some((name, mask.constant(enumerator)?))
        }
        _ => None,
    }
}

/// Reads entries like `{ 1 << BIT, "NAME" }`. `None` if the value of any is not known.
fn table(entries: &[Node<'_>], enumerator: Enumerator<'_>) -> Option<Table> {
    let mut table = Table::new();
    for entry in entries {
        // An entry without a name ends the table.
        if let Node::List(parts) = entry
            && let [value, Node::Text(name)] = &parts[..]
        {
            table.push((value.constant(enumerator)?, (*name).into()));
        }
    }
    Some(table)
}
