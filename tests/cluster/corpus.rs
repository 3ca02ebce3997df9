//! Real files of Batch AI and Shipyard, where that collection is at hand.

use crate::support::{Sandbox, assert_has};

#[test]
#[ignore = "needs the corpus; tests/run runs it"]
fn every_row_reads_as_the_index_says_and_its_translation_reads_back() {
    let (sandbox, corpus) = (Sandbox::new(), crate::support::in_project("../shared/corpus"));
    let index = std::fs::read_to_string(format!("{corpus}/index.tsv")).unwrap();
    assert!(index.lines().count() > 100);
    for row in index.lines().skip(1) {
        let [path, _, _, _, kind, expected, nodes, _, notes] = Vec::from_iter(row.split('\t'))[..]
        else {
            panic!("{row}")
        };
        let listed = notes.split_once("jobs files: ").map(|(_, files)| {
            files.split(' ').map(|file| vec![format!("--jobs={file}")]).collect()
        });
        for flags in listed.unwrap_or(vec![Vec::new()]) {
            println!("{path} {flags:?}");
            let checked = sandbox.ranq(
                &[&["check", &*format!("{corpus}/{path}")], &crate::support::strs(&flags)[..]]
                    .concat(),
            );
            let causes = ["trailing comma", "line break", "Windows pool", "no jobs file"];
            if let Some(cause) = causes.into_iter().find(|cause| expected.contains(cause)) {
                checked.fails(2, cause);
            } else if kind == "cluster" {
                let printed =
                    ranq_spec::Document::from_bytes(path, checked.ok().as_bytes()).unwrap();
                assert!(printed.parse_checked(ranq_spec::Pool::check).unwrap().prep.is_some());
            } else {
                let printed = checked.ok();
                assert_has(&printed, &format!("nodes: {nodes}"));
                assert_eq!(
                    sandbox.ranq(&["check", &sandbox.write("again.yaml", &printed)]).ok(),
                    printed
                );
            }
        }
    }
}
