use proptest::prelude::*;
use serde_json::json;

use super::*;

fn to_json(node: &Node) -> serde_json::Value {
    match &node.value {
        Value::Null => json!(null),
        Value::Bool(boolean) => json!(boolean),
        Value::Integer(integer) => json!(integer),
        Value::Float(float) => json!(float),
        Value::String(string) => json!(**string),
        Value::List(items) => items.iter().map(to_json).collect(),
        Value::Map(entries) => {
            entries.iter().map(|(key, node)| (key.clone(), to_json(node))).collect()
        }
    }
}

fn documents(text: &str) -> serde_json::Value {
    parse(text).into_iter().map(|document| to_json(&document.unwrap())).collect()
}

fn error(text: &str) -> String {
    parse(text).into_iter().find_map(Result::err).unwrap().in_file("f").to_string()
}

#[test]
fn yaml_as_kubectl_reads_it() {
    for (text, expected) in [
        ("[0644, 0o644, 0x1F, 0b11, -010, 089, 1_000]", json!([420, 420, 31, 3, -8, 89, 1000])),
        (
            "[1.0, 1e3, .5, 1.2.3, 1:30, 2001-01-01]",
            json!([1, 1000, 0.5, "1.2.3", "1:30", "2001-01-01"]),
        ),
        (
            "[yes, Off, y, yEs, 'no', ~, -inf]",
            json!([true, false, true, "yEs", "no", null, "-inf"]),
        ),
        ("[!!str 1, !!int '1', !!binary aGk=]", json!(["1", 1, "hi"])),
        ("on: a\n010: b\n'y': c", json!({"true": "a", "8": "b", "y": "c"})),
        ("a: 1\na: 2", json!({"a": 2})),
        ("a: 1\n<<: [{a: 2, b: 2}, {b: 3, c: 3}]\nc: 4", json!({"a": 2, "b": 2, "c": 4})),
        ("a: &x [1]\nb: *x", json!({"a": [1], "b": [1]})),
        ("a: |\r\n  b\r\n  ---\r\n", json!({"a": "b\n---\n"})),
        ("\u{feff}%YAML 1.1\n---\na: b", json!({"a": "b"})),
        ("# comment\ra: b\r", json!({"a": "b"})),
        ("{a: b}", json!({"a": "b"})),
    ] {
        assert_eq!(documents(text), json!([expected]), "{text}");
    }
}

#[test]
fn several_documents() {
    let expected = json!([{"a": 1}, {"b": "😀"}]);
    assert_eq!(documents("---\n# none\n---\na: 1\n---# Source: x\nb: 😀\n...\n---\n"), expected);
    assert_eq!(documents("{\n\t\"a\": 1.0}{\"b\": \"\\ud83d\\ude00\"}\n"), expected);
    assert_eq!(documents("{\"a\": 1}\n---\nb: 😀"), expected);
    let outcomes = parse("a: [\n---\nb: 1\n---\n\tc: 1\n d");
    assert_eq!(Vec::from_iter(outcomes.iter().map(Result::is_ok)), [false, true, false]);
}

#[test]
fn lines_of_fields() {
    let yaml = "---\n---\n\na:\n  b:\n  - 1\n  - c.d: 1\n    e: 2";
    let json = "\n\n{\n\"a\": {\n\"b\": [\n1,\n{\"c.d\": 1,\n\"e\": 2\n}]}}";
    for text in [yaml, json] {
        let tree = parse(text).remove(0).unwrap();
        let paths = ["a", "a.b", "a.b[0]", "a.b[1][c.d]", "a.b[1].e", "a.b[1].e.f", "a.b[9].e"];
        assert_eq!(paths.map(|path| tree.line_of(path)), [4, 5, 6, 7, 8, 8, 5], "{text}");
    }
}

#[test]
fn encodings() {
    let units = || "\u{feff}a: é".encode_utf16();
    assert_eq!(unicode(units().flat_map(u16::to_le_bytes).collect()).unwrap(), "a: é");
    assert_eq!(unicode(units().flat_map(u16::to_be_bytes).collect()).unwrap(), "a: é");
    assert_eq!(unicode(b"a:\n  \xe9".to_vec()).unwrap_err().line, 2);
    assert!(unicode(b"a\0:\0".to_vec()).is_err());
}

#[test]
fn broken_text_gets_a_line_and_a_cure() {
    assert!(error("a:\n\tb: c").starts_with("f:2: invalid YAML"));
    assert!(error("a:\n\tb: c").ends_with("indent with spaces, not tabs"));
    assert!(error("a: {{ .Values.a }}").contains("helm template"));
    assert!(error("{\"a\": 1}\n{\"a\": 1}\n{\"a\" 1}").starts_with("f:3: invalid JSON"));
    assert!(error("a: &x [*x]").starts_with("f:1: "));
}

#[test]
fn a_unicode_space_is_named_where_it_breaks_the_text() {
    // `_` stands for the space.
    for (text, line) in [
        ("a:_1\nb: 2", 1),
        ("a: 1\nb:_2\nc: 3", 2),
        ("a:_1\nb:_2", 1),
        ("a:_1\nb:_2\nc:\n  d:_3", 1),
        ("a:_\n  b: 1", 1),
        ("a: _\n  b: 1", 1),
        ("a_: 1", 1),
        ("a: {b:_1}", 1),
        ("a: {b: 1,_c: 2}", 1),
        ("a: 'b'_\nc: 1", 1),
        ("a: |_\n  b", 1),
        ("a:\n__b: 1", 2),
        ("a:\n  b: 1\n _c: 1", 3),
        ("a: 1\n_\nb: 1", 2),
        ("a: |\n__b\nc: 1", 2),
        ("a:\n-_b: 1", 2),
        ("a:\n- b\n-_c\nd: 1", 3),
        ("a:\n- b:_1\n  c: x_y", 2),
        ("---\na: b:_c # d_e\nf: |\n  g:_h\ni:_1\nj: k_l", 5),
        ("{\n_\"a\": 1}", 2),
        ("{\"a\": \"b_c\",\n\"d\":_\"e\"}", 2),
    ] {
        for (space, name) in [("\u{a0}", "no-break space (U+00A0)"), ("\u{3000}", "(U+3000)")] {
            let error = error(&text.replace('_', space));
            assert!(error.starts_with(&format!("f:{line}: ")), "{text}: {error}");
            assert!(error.contains(name), "{text}: {error}");
        }
    }
    let other_fault = "a: b:\u{a0}c\n  d: e\u{a0}f";
    assert!(error(other_fault).contains("check the indentation"));
}

#[test]
fn unicode_spaces_and_fences_are_text_within_values() {
    let text = "a: b:_c_\n'_d': [e:_f, \"_\"] #_\ng: |\n  ```\n  _h:_i\n  ```\nj_k:\n- -_l";
    let expected = json!([{
        "a": "b:_c_", "_d": ["e:_f", "_"], "g": "```\n_h:_i\n```\n", "j_k": ["-_l"],
    }]);
    let odd = |text: &str| text.replace('_', "\u{a0}");
    assert_eq!(
        documents(&odd(text)),
        odd(&expected.to_string()).parse::<serde_json::Value>().unwrap()
    );
}

#[test]
fn a_markdown_fence_is_named() {
    for (text, line) in [
        ("```yaml\na: 1\n```", 1),
        ("a: |\n  ```\n  b\n```\n", 4),
        ("\n  ```\n  a: 1\n  ```", 2),
        ("Save this file\n\n~~~yaml\na: 1\n~~~", 3),
        ("~~~\n---\na: 1", 1),
        ("a: 1\n---\nb: 1\n```", 4),
        ("```json\n{\"a\": 1}\n```", 1),
        ("{\"a\": 1}\n```", 2),
    ] {
        let expected = format!("f:{line}: this line is a Markdown code fence");
        assert!(error(text).starts_with(&expected), "{text}: {}", error(text));
    }
    assert!(error("a: |\n  ```\nb: c\n  d: e").contains("check the indentation"));
}

#[test]
fn limits() {
    let chain = |count: usize, uses: usize| {
        let level = |at| format!("a{}: &a{0} [{}]\n", at + 1, format!("*a{at},").repeat(uses));
        "a0: &a0 x\n".to_owned() + &(0..count).map(level).collect::<String>()
    };
    assert!(error(&chain(30, 9)).contains("limit of 32 MiB"));
    assert!(parse(&chain(1, 10_000))[0].is_ok());
    for deep in
        [chain(200, 1), "[".repeat(100_000), "{\"a\":".repeat(100_000), "- ".repeat(100_000)]
    {
        assert!(error(&deep).contains("limit of 100 levels"), "{}", error(&deep));
    }
    assert_eq!(parse(&"---\na: b\n".repeat(5000)).len(), 5000);
}

fn any_json() -> impl Strategy<Value = serde_json::Value> {
    let leaf = prop_oneof![
        any::<bool>().prop_map(|it| json!(it)),
        any::<i64>().prop_map(|it| json!(it)),
        "[ -~é😀\n]{0,8}".prop_map(|it| json!(it)),
    ];
    leaf.prop_recursive(4, 32, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(|it| json!(it)),
            prop::collection::btree_map("[ -~]{0,5}", inner, 0..4).prop_map(|it| json!(it)),
        ]
    })
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn both_readers_agree_on_json(value in any_json()) {
        let value = json!({"a": value});
        prop_assert_eq!(documents(&format!("{value:#}")), json!([value]));
        prop_assert_eq!(documents(&format!("---\n{value:#}")), json!([value]));
    }

    #[test]
    fn errors_lie_within_the_text(text in r#"(---|<<|&a|\*a|!!int|: |- |[\n\t {}\[\],"'|>?#%aé0]){0,30}"#) {
        for error in parse(&text).into_iter().filter_map(Result::err) {
            prop_assert!((1..=text.lines().count() + 1).contains(&error.line));
        }
    }
}
