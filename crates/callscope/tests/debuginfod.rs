//! debuginfod works in the set-ups in which elfutils' client does. Every server is on loopback.

use callscope_testkit::{Background, Run, Scratch, wait_until};

const NEW_KEY: &str =
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-384 -nodes -days 2";

/// A stripped program, and its debug file where callscope does not look.
fn stripped_program() -> Scratch {
    let scratch = Scratch::with_fixtures("debuginfod");
    scratch.sh("gcc -g \"$ROOT/tests/fixtures/debug_info/shapes.c\" -o shapes &&
        objcopy --only-keep-debug shapes served && strip shapes");
    scratch
}

/// A running `mock.py`.
struct Mock {
    address: String,
    _server: Background,
}

impl Mock {
    fn start(scratch: &Scratch, options: &[&str]) -> Mock {
        let mut command = scratch.command("/usr/bin/python3");
        let mut server = Background::start(command.args(["mock.py", "served"]).args(options));
        wait_until("the mock's port", || {
            assert!(!server.has_ended(), "{}", server.stderr());
            server.stdout().ends_with('\n')
        });
        Mock { address: format!("127.0.0.1:{}", server.stdout().trim()), _server: server }
    }
}

/// Asks about a function that only the debug file knows, with just these variables set.
fn ask_with_cache(scratch: &Scratch, variables: &str) -> Run {
    let command = "callscope list area -x shapes";
    scratch.shell(&format!("env -i PATH=\"$PATH\" HOME=\"$PWD/home\" {variables} {command}"))
}

fn ask(scratch: &Scratch, variables: &str) -> Run {
    scratch.sh("rm -rf home requests");
    ask_with_cache(scratch, variables)
}

#[track_caller]
fn assert_found(run: Run) {
    assert!(run.stdout.contains("const char *label"), "{run:?}");
}

#[track_caller]
fn assert_refused(run: Run, why: &str) {
    assert!(run.status == 1 && run.stderr.contains(why), "{run:?}");
}

#[test]
fn https_trusts_the_systems_certificates() {
    let scratch = stripped_program();
    scratch.sh(&format!(
        "{NEW_KEY} -subj /CN=authority -keyout authority.key -out authority.pem &&
         {NEW_KEY} -subj /CN=server -CA authority.pem -CAkey authority.key -keyout key -out server \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE &&
         cat key server > both.pem"
    ));
    let server = Mock::start(&scratch, &["--tls", "both.pem"]);
    let url = format!("DEBUGINFOD_URLS=https://{}", server.address);
    assert_refused(ask(&scratch, &url), "certificate");
    assert_found(ask(&scratch, &format!("{url} SSL_CERT_FILE=authority.pem")));
}

#[test]
fn plain_http_goes_to_its_own_proxy_without_a_tunnel() {
    let scratch = stripped_program();
    let proxy = Mock::start(&scratch, &["--demand", "Proxy-Authorization: Basic bWU6c2VjcmV0"]);
    let lacking = Mock::start(&scratch, &["--lacking"]);
    let url = &lacking.address;
    let proxy_url = format!("http://me:secret@{}", proxy.address);
    assert_found(ask(&scratch, &format!("DEBUGINFOD_URLS={url} http_proxy={proxy_url}")));
    assert!(scratch.read("requests").starts_with(&format!("GET http://{url}/buildid/")));

    let server = Mock::start(&scratch, &[]);
    let url = format!("DEBUGINFOD_URLS={}", server.address);
    assert_found(ask(&scratch, &format!("{url} https_proxy={}", lacking.address)));
    assert_found(ask(
        &scratch,
        &format!("{url} all_proxy={} no_proxy=127.0.0.0/8", lacking.address),
    ));
}

#[test]
fn headers_are_sent_and_passwords_are_not_shown() {
    let scratch = stripped_program();
    let server = Mock::start(&scratch, &["--demand", "X-Token: open sesame"]);
    let url = format!("DEBUGINFOD_URLS=http://me:secret@{}", server.address);
    let refused = ask(&scratch, &url);
    assert!(!refused.stderr.contains("secret"));
    assert_refused(refused, "401");
    scratch.write("headers", "Other: 1\n\nX-Token: open sesame\n");
    assert_found(ask(&scratch, &format!("{url} DEBUGINFOD_HEADERS_FILE=headers")));
}

#[test]
fn a_folder_can_be_a_server_and_the_cache_is_private() {
    let scratch = stripped_program();
    scratch.sh("install -D served \"store/buildid/$(readelf -n shapes |
        awk '/Build ID/ { print $3 }')/debuginfo\"");
    let url = "DEBUGINFOD_URLS=file://$PWD/store";
    assert_found(ask(&scratch, url));
    let modes = scratch.sh("find home/.cache/debuginfod_client -printf '%m '");
    assert_eq!(modes, "700 700 400 ");

    scratch.sh("mv home/.cache/debuginfod_client home/.debuginfod_client_cache && rm -r store");
    assert_found(ask_with_cache(&scratch, url));
}

#[test]
fn a_failure_is_tried_again_and_a_silent_server_holds_up_no_other() {
    let scratch = stripped_program();
    let flaky = Mock::start(&scratch, &["--fail", "3"]);
    let url = format!("DEBUGINFOD_URLS={}", flaky.address);
    assert_refused(ask(&scratch, &format!("{url} DEBUGINFOD_RETRY_LIMIT=0")), "503");
    assert_found(ask(&scratch, &url));

    let silent = Mock::start(&scratch, &["--delay", "1000"]);
    let both = format!("DEBUGINFOD_URLS='{} {}'", silent.address, flaky.address);
    assert_found(ask(&scratch, &format!("{both} DEBUGINFOD_TIMEOUT=0")));
}

#[test]
fn a_miss_is_remembered_for_as_long_as_the_cache_says() {
    let scratch = stripped_program();
    let server = Mock::start(&scratch, &["--lacking"]);
    let url = format!("DEBUGINFOD_URLS={}", server.address);
    let requests_after_asking = || {
        assert_eq!(ask_with_cache(&scratch, &url).status, 1);
        scratch.read("requests").lines().count()
    };
    let first = requests_after_asking();
    assert_eq!(requests_after_asking(), first);
    scratch.write("home/.cache/debuginfod_client/cache_miss_s", "0\n");
    assert_eq!(requests_after_asking(), 2 * first);
}

#[test]
fn ima_enforcing_takes_only_files_that_a_trusted_key_has_signed() {
    let scratch = stripped_program();
    scratch.sh(&format!(
        "mkdir trusted other && {NEW_KEY} -subj /CN=other -keyout other.key -out other/key.pem &&
         {NEW_KEY} -subj /CN=signer -keyout signer.key -outform der -out trusted/key.der &&
         openssl dgst -sha256 -sign signer.key -out signature served"
    ));
    let unsigned = Mock::start(&scratch, &[]);
    let signed = Mock::start(&scratch, &["--signature", "signature"]);
    let variables = |server: &Mock, folders: &str| {
        let address = &server.address;
        format!("DEBUGINFOD_URLS='ima:enforcing {address}' DEBUGINFOD_IMA_CERT_PATH={folders}")
    };
    assert_refused(ask(&scratch, &variables(&unsigned, "trusted")), "has no signature");
    assert_refused(ask(&scratch, &variables(&signed, "other")), "no certificate");
    assert_eq!(scratch.sh("find home -type f -size +0"), "");
    assert_found(ask(&scratch, &variables(&signed, "other:trusted")));
}
