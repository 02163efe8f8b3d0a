//! The JSON events of a trace.

use serde_json::Value;

use crate::Run;

pub struct Trace {
    /// Every line, the summary too.
    pub events: Vec<Value>,
    pub run: Run,
}

impl Trace {
    #[track_caller]
    pub fn new(json: &str, run: Run) -> Trace {
        let parse =
            |line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"));
        Trace { events: json.lines().map(parse).collect(), run }
    }

    /// The events of one kind (`call`, `return`, `unwind`, `hit`) for one function.
    pub fn of(&self, kind: &str, function: &str) -> Vec<&Value> {
        self.events.iter().filter(|e| e["event"] == kind && e["function"] == function).collect()
    }

    /// How many of a function's records are shown. A return with no value stands in for a lost one.
    pub fn records_of(&self, function: &str) -> usize {
        let has_value = |event: &&&Value| event["value"].get("unavailable").is_none();
        self.of("call", function).len()
            + self.of("return", function).iter().filter(has_value).count()
    }

    #[track_caller]
    pub fn summary(&self) -> &Value {
        let last = self.events.last().filter(|event| event["event"] == "summary");
        last.unwrap_or_else(|| panic!("no summary; stderr: {}", self.run.stderr))
    }

    /// A line an event, a space a level: `>f` for a call, `<f` a return, `!f` an unwind, `*f` a hit.
    pub fn outline(&self) -> Vec<String> {
        let line = |event: &Value| {
            let mark = match event["event"].as_str()? {
                "call" => '>',
                "return" => '<',
                "unwind" => '!',
                "hit" => '*',
                _ => return None,
            };
            let indent = " ".repeat(event["depth"].as_u64()? as usize);
            Some(format!("{indent}{mark}{}", event["function"].as_str()?))
        };
        self.events.iter().filter_map(line).collect()
    }
}
