//! The part of C in which tracepoints' print formats compute what they print.

/// Bounds the recursion. The deepest real formats nest about thirty brackets.
const MAX_DEPTH: u32 = 200;

/// Each with its precedence, which is C's. Longer spellings come first.
#[rustfmt::skip]
const OPERATORS: [(&str, u8); 10] = [
    ("<<", 4), (">>", 4), ("|", 1), ("^", 2), ("&", 3), ("+", 5), ("-", 5), ("*", 6), ("/", 6), ("%", 6),
];

/// Casts and parentheses leave no trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Node<'a> {
    Number(u64),
    Text(&'a str),
    /// An enumerator.
    Name(&'a str),
    /// `REC->name`.
    Field(&'a str),
    Complement(Box<Node<'a>>),
    Binary(&'static str, Box<[Node<'a>; 2]>),
    /// `test ? then : otherwise`.
    Choice(Box<[Node<'a>; 3]>),
    Call(&'a str, Vec<Node<'a>>),
    /// `{ a, b }`.
    List(Vec<Node<'a>>),
}

impl<'a> Node<'a> {
    /// `None` if the text is not one whole expression of the kinds above.
    pub fn parse(text: &'a str) -> Option<Node<'a>> {
        let mut parser = Parser { rest: text, depth: 0 };
        let node = parser.choice()?;
        parser.rest.trim().is_empty().then_some(node)
    }

    /// Its value, if it is a constant.
    pub fn constant(&self, enumerator: &dyn Fn(&str) -> Option<u64>) -> Option<u64> {
        match self {
            Node::Number(value) => Some(*value),
            Node::Name(name) => enumerator(name),
            Node::Complement(operand) => Some(!operand.constant(enumerator)?),
            Node::Choice(parts) => {
                let [test, then, otherwise] = &**parts;
                if test.constant(enumerator)? != 0 { then } else { otherwise }.constant(enumerator)
            }
            Node::Binary(operator, operands) => {
                let left = operands[0].constant(enumerator)?;
                let right = operands[1].constant(enumerator)?;
                match *operator {
                    "<<" => left.checked_shl(right.try_into().ok()?),
                    ">>" => left.checked_shr(right.try_into().ok()?),
                    "|" => Some(left | right),
                    "^" => Some(left ^ right),
                    "&" => Some(left & right),
                    "+" => Some(left.wrapping_add(right)),
                    "-" => Some(left.wrapping_sub(right)),
                    "*" => Some(left.wrapping_mul(right)),
                    "/" => left.checked_div(right),
                    _ => left.checked_rem(right),
                }
            }
            Node::Text(_) | Node::Field(_) | Node::Call(..) | Node::List(_) => None,
        }
    }
}

struct Parser<'a> {
    rest: &'a str,
    depth: u32,
}

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

impl<'a> Parser<'a> {
    fn eat(&mut self, token: &str) -> bool {
        let Some(rest) = self.rest.trim_start().strip_prefix(token) else { return false };
        self.rest = rest;
        true
    }

    fn expect(&mut self, token: &str) -> Option<()> {
        self.eat(token).then_some(())
    }

    fn word(&mut self) -> &'a str {
        let text = self.rest.trim_start();
        let word;
        (word, self.rest) = text.split_at(text.find(|c| !is_word(c)).unwrap_or(text.len()));
        word
    }

    fn nested(&mut self, parse: fn(&mut Self) -> Option<Node<'a>>) -> Option<Node<'a>> {
        if self.depth == MAX_DEPTH {
            return None;
        }
        self.depth += 1;
        let node = parse(self);
        self.depth -= 1;
        node
    }

    fn choice(&mut self) -> Option<Node<'a>> {
        let test = self.binary(0)?;
        if !self.eat("?") {
            return Some(test);
        }
        let then = self.nested(Self::choice)?;
        self.expect(":")?;
        Some(Node::Choice(Box::new([test, then, self.nested(Self::choice)?])))
    }

    /// Takes the operators that bind tighter than `floor`.
    fn binary(&mut self, floor: u8) -> Option<Node<'a>> {
        let mut left = self.operand()?;
        loop {
            let rest = self.rest.trim_start();
            let next = OPERATORS.iter().find(|(spelling, _)| rest.starts_with(spelling));
            let Some(&(operator, precedence)) = next.filter(|(_, own)| *own > floor) else {
                return Some(left);
            };
            self.expect(operator)?;
            left = Node::Binary(operator, Box::new([left, self.binary(precedence)?]));
        }
    }

    fn operand(&mut self) -> Option<Node<'a>> {
        if self.eat_cast() {
            return self.nested(Self::operand);
        }
        if self.eat("~") {
            return Some(Node::Complement(self.nested(Self::operand)?.into()));
        }
        if self.eat("-") {
            return Some(Node::Binary(
                "-",
                Box::new([Node::Number(0), self.nested(Self::operand)?]),
            ));
        }
        if self.eat("(") {
            let inner = self.nested(Self::choice)?;
            self.expect(")")?;
            return Some(inner);
        }
        if self.eat("{") {
            return Some(Node::List(self.items("}")?));
        }
        if self.eat("\"") {
            let text;
            (text, self.rest) = self.rest.split_once('"')?;
            return Some(Node::Text(text));
        }
        match self.word() {
            "" => None,
            "REC" if self.eat("->") => Some(Node::Field(self.word())),
            word if word.starts_with(|c: char| c.is_ascii_digit()) => {
                number(word).map(Node::Number)
            }
            function if self.eat("(") => Some(Node::Call(function, self.items(")")?)),
            name => Some(Node::Name(name)),
        }
    }

    fn items(&mut self, close: &str) -> Option<Vec<Node<'a>>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(self.nested(Self::choice)?);
            self.eat(",");
        }
        Some(items)
    }

    /// Words in parentheses are a type if an operand follows them with no operator between.
    fn eat_cast(&mut self) -> bool {
        let Some(text) = self.rest.trim_start().strip_prefix('(') else { return false };
        let is_in_type = |c: char| is_word(c) || c == ' ' || c == '*';
        let Some(after) = text.trim_start_matches(is_in_type).strip_prefix(')') else {
            return false;
        };
        let is_cast = after.trim_start().starts_with(|c| is_word(c) || c == '(' || c == '~');
        if is_cast {
            self.rest = after;
        }
        is_cast
    }
}

fn number(word: &str) -> Option<u64> {
    let digits = word.trim_end_matches(['u', 'U', 'l', 'L']);
    match digits.as_bytes() {
        [b'0', b'x' | b'X', ..] => u64::from_str_radix(&digits[2..], 16).ok(),
        [b'0', ..] => u64::from_str_radix(digits, 8).ok(),
        _ => digits.parse().ok(),
    }
}
