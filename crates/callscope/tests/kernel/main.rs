//! Every test that traces a kernel. They are one binary so that each guest boots once.

mod runner;
