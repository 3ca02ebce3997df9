use super::*;

fn rate(value: f64) -> Outcome {
    Outcome::Passed([("it".into(), value)].into())
}

fn error() -> Outcome {
    Outcome::Error("refused".into())
}

/// Plays a test to its end. The nodes from `judged` on are peers. Returns the nodes with findings.
fn play(
    (judged, nodes, size): (usize, usize, usize),
    mut run: impl FnMut(&[usize], usize) -> Outcome,
) -> BTreeMap<usize, Vec<Finding>> {
    let all = Vec::from_iter(0..nodes);
    let ((judged, peers), mut trials) = (all.split_at(judged), Vec::new());
    let peer_set = BTreeSet::from_iter(peers.iter().copied());
    let mut groups = match size {
        1 => all.iter().map(|&node| vec![node]).collect(),
        _ => rounds::of_pairs(&all).concat(),
    };
    for retest in 0..=MOST_RETEST_ROUNDS {
        let trial = |nodes: Group| Trial { outcome: run(&nodes, retest), nodes, retest };
        trials.extend(groups.into_iter().map(trial));
        groups = Evidence::new(&trials, &peer_set, 0.5).next_round(judged, peers, size, retest + 1);
        if groups.is_empty() {
            break;
        }
    }
    assert!(groups.is_empty(), "the rounds ran out");
    let evidence = Evidence::new(&trials, &peer_set, 0.5);
    let findings = judged.iter().map(|&node| (node, evidence.findings(node)));
    findings.filter(|(_, findings)| !findings.is_empty()).collect()
}

fn proven_slow(findings: &BTreeMap<usize, Vec<Finding>>) -> Vec<usize> {
    for found in findings.values() {
        assert!(matches!(found[..], [Finding::Slow { is_proven: true, .. }]), "{findings:?}");
    }
    findings.keys().copied().collect()
}

#[test]
fn every_slow_minority_of_a_small_pool_is_named_and_none_of_its_partners() {
    for (nodes, size) in (3..=8).flat_map(|nodes| [(nodes, 1), (nodes, 2)]) {
        for mask in (0..1u32 << nodes).filter(|mask| mask.count_ones() as usize * 2 < nodes) {
            let is_slow = |node: &usize| mask >> node & 1 == 1;
            let run = |group: &[usize], _| rate(if group.iter().any(is_slow) { 1.0 } else { 10.0 });
            let slow = Vec::from_iter((0..nodes).filter(is_slow));
            assert_eq!(proven_slow(&play((nodes, nodes, size), run)), slow, "{nodes} by {size}");
        }
    }
}

#[test]
fn a_quarter_of_a_large_pool_is_named_within_the_same_rounds() {
    let run =
        |group: &[usize], _| rate(if group.iter().any(|it| it % 4 == 0) { 1.0 } else { 10.0 });
    assert_eq!(proven_slow(&play((404, 404, 2), run)), Vec::from_iter((0..404).step_by(4)));
}

#[test]
fn noise_names_nobody_and_hides_no_slow_node() {
    let mut state = 1u64;
    for slow in [None, Some(5)].into_iter().cycle().take(1000) {
        let findings = play((8, 8, 2), |group, _| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            // A trial keeps anything from a fifth of its speed to all of it.
            let noise = 0.2 + ((state >> 33) % 801) as f64 / 1000.0;
            rate(noise * if slow.is_some_and(|it| group.contains(&it)) { 1.0 } else { 20.0 })
        });
        assert_eq!(proven_slow(&findings), Vec::from_iter(slow));
    }
}

#[test]
fn a_control_that_is_as_slow_clears_a_suspect() {
    let run = |group: &[usize], retest| rate(if retest > 0 || group == [2] { 3.0 } else { 10.0 });
    assert_eq!(play((4, 4, 1), run), [].into());
}

#[test]
fn peers_set_the_standard_and_are_not_judged() {
    let run = |group: &[usize], _| rate(if group[0] <= 20 { 1.0 } else { 10.0 });
    assert_eq!(proven_slow(&play((20, 23, 1), run)), Vec::from_iter(0..20));
}

#[test]
fn an_error_is_the_nodes_only_if_others_pass() {
    let broken = |is_proven| vec![Finding::Broken { why: "refused".into(), is_proven }];
    for size in [1, 2] {
        let run = |group: &[usize], _| if group.contains(&1) { error() } else { rate(1.0) };
        assert_eq!(play((5, 5, size), run), [(1, broken(true))].into());
        let nowhere = play((2, 2, size), |_, _| error());
        assert_eq!(nowhere, [(0, broken(false)), (1, broken(false))].into());
    }
    assert_eq!(play((1, 1, 2), |_, _| rate(1.0)), [(0, vec![Finding::NeverRan])].into());
}

#[test]
fn a_pass_makes_up_for_an_error_but_not_for_a_fault() {
    let once = |first: Outcome| {
        play((1, 1, 1), |_, retest| if retest == 0 { first.clone() } else { rate(1.0) })
    };
    assert_eq!(once(error())[&0], [Finding::FailedOnce("refused".into())]);
    assert_eq!(
        once(Outcome::Untested("no tool".into()))[&0],
        [Finding::Untested("no tool".into())]
    );
    let fault = Finding::Broken { why: "wrong".into(), is_proven: true };
    assert_eq!(once(Outcome::Failed("wrong".into()))[&0], [fault]);
}

#[test]
fn a_link_between_sound_nodes_is_tried_again_and_then_blamed_on_both() {
    let link = |outcome: Outcome, until| {
        let is_hit = |group: &[usize], retest| group.iter().all(|&it| it < 2) && retest < until;
        play(
            (6, 6, 2),
            |group, retest| if is_hit(group, retest) { outcome.clone() } else { rate(1.0) },
        )
    };
    let broken = |partner| vec![Finding::BrokenLink { partner, why: "refused".into() }];
    assert_eq!(link(error(), 1), [].into());
    assert_eq!(link(error(), 99), [(0, broken(1)), (1, broken(0))].into());
    assert_eq!(link(Outcome::Failed("refused".into()), 1), [(0, broken(1)), (1, broken(0))].into());
}
