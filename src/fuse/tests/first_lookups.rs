//! A new utility hears of each known name from one request at a time.
//!
//! gocryptfs with `-sharedstorage` makes a node for each of two first lookups that overlap.

use super::Machine;
use super::kernel::Cache;
use crate::fuse::wire::*;

fn looks_up(request: &Request) -> bool {
    matches!(request.opcode(), opcode::LOOKUP | opcode::READDIRPLUS)
}

#[test]
fn no_two_requests_introduce_one_file() {
    for seed in 0..200 {
        let mut machine = Machine::new(seed);
        let (names, nodes) = Default::default();
        let mut cache = Cache { queues: machine.queues.clone(), names, nodes };
        let (mut files, mut listings) = (Vec::new(), Vec::new());
        machine.round(vec![async {
            let mut parent = ROOT;
            for name in ["a", "b", "c"] {
                let request = Request::new(opcode::MKDIR, parent, mkdir::SIZE);
                let made = cache.call(request.with_name(name.as_bytes())).await.unwrap();
                parent = cache.learn(parent, name, made.body());
                files.push(parent);
                let opened = cache.call(Request::new(opcode::OPENDIR, ROOT, open::SIZE)).await;
                listings.push(opened.unwrap().get(opened::HANDLE));
            }
        }]);

        machine.crash();
        let list = |handle| {
            let request = Request::new(opcode::READDIRPLUS, ROOT, transfer::SIZE);
            request.with(HANDLE, handle).with(transfer::LENGTH, 4096)
        };
        let mut requests = vec![Request::new(opcode::LOOKUP, ROOT, 0).with_name(b"a")];
        requests.extend(files.iter().map(|&it| Request::new(opcode::GETATTR, it, getattr::SIZE)));
        requests.extend(listings.into_iter().map(list));
        machine.random.shuffle(&mut requests);
        for request in requests {
            machine.queues.borrow_mut().send(request);
        }
        while machine.step() {
            let of_top = machine.unread.iter().chain(&machine.read).filter(|it| it.node() == ROOT);
            let overlapping = of_top.filter(|it| looks_up(it)).count();
            assert!(overlapping <= 1 || machine.utility.knows_a_file(), "seed {seed}");
        }
        assert_eq!(machine.relay.load()[2], 0, "a job waits for ever");
    }
}
