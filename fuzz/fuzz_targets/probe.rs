//! The probe parser, on any text.

#![no_main]

use callscope_probe::Spec;

libfuzzer_sys::fuzz_target!(|text: &str| {
    match Spec::parse(text) {
        Ok(spec) => assert!(Spec::parse(&spec.to_string()).is_ok()),
        // Its message points into the text.
        Err(error) => assert!(!error.to_string().is_empty()),
    }
});
