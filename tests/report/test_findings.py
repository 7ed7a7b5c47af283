"""What the report concludes from sound logs."""

import unittest

from reports import SAMPLE, ReportTest, alloc, call, decision, event, free, summary, table


class Merging(ReportTest):
    def test_released_schema_gives_the_recorded_report(self):
        text = self.report_on(SAMPLE.read_text())
        self.assertEqual(text, SAMPLE.with_suffix(".txt").read_text())

    def test_calls_add_up_and_peaks_do_not(self):
        text = self.report_on(
            summary(pid=1, calls=10, hits=9, peak_used=1024, peak_reserved=8192),
            summary(pid=2, calls=30, hits=21, peak_used=3072, peak_reserved=4096),
            summary(pid=2, device=-1, feature="pinned", calls=10000, hits=9999),
            summary(pid=2, feature="copy"),
        )
        self.assertEqual(
            table(text, "Peaks and hit rates"),
            [
                ["1", "host", "pinned", "10000", "99.9%", "0 B", "0 B"],
                ["2", "device 0", "async", "40", "75.0%", "3 KiB", "8 KiB"],
                ["1", "device 0", "copy", "0", "-", "0 B", "0 B"],
            ],
        )

    def test_memory_pinned_for_a_device_is_the_hosts_peak(self):
        text = self.report_on(summary(peak_used=1024), summary(feature="pinned", peak_used=4096))
        self.assertEqual(table(text, "Processes")[0][2:4], ["1 KiB", "4 KiB"])

    def test_equal_decisions_share_a_row_in_the_order_they_were_made(self):
        text = self.report_on(decision(pid=1), decision(pid=2), decision(pid=2, choice="native"))
        rows = [(row[0], row[3]) for row in table(text, "Decisions")]
        self.assertEqual(rows, [("2", "pool"), ("1", "native")])

    def test_count_at_exit_includes_the_first_warning(self):
        text = self.report_on(
            event("warning", pid=1, message="slow"),
            event("warning", pid=2, message="slow"),
            event("warning", pid=1, message="slow", count=5),
            event("warning", pid=3, message="slow", count=10),
        )
        self.assertEqual(table(text, "Warnings"), [["3", "16", "-", "-", "slow"]])

    def test_equal_pids_in_two_files_are_two_processes(self):
        self.write("a/log.jsonl", alloc(0x1000, 100) + event("summary"))
        self.write("b/log.jsonl", free(0x1000) + event("summary"))
        text = self.run_report("a/log.jsonl", "b/log.jsonl", "--trace", "out.json").stdout
        self.assertEqual(
            table(text, "Leaks"),
            [["pid 7 (a/log.jsonl)", "device 0", "all calls (1 block)", "100 B"]],
        )
        self.assertEqual(len({entry["pid"] for entry in self.trace("M")}), 2)

    def test_runs_appended_under_one_pid_are_told_apart(self):
        first = alloc(0x1000, 100) + summary(calls=1)
        for second in (decision() + summary(calls=2), summary(calls=2), summary(calls=2, at=5)):
            with self.subTest(second):
                row = table(self.report_on(first, second), "Peaks and hit rates")[0]
                self.assertEqual((row[0], row[3]), ("2", "3"))

    def test_free_just_after_the_summary_belongs_to_the_same_process(self):
        text = self.report_on(alloc(0x1000, 100), event("summary"), free(0x1000, at=0.01))
        self.assertIn("from 1 process", text)
        self.assertIn("Leaks\n  None.", text)

    def test_endless_kinds_of_warning_are_counted_not_kept(self):
        text = self.report_on(*(event("warning", message=f"w{n}") for n in range(1005)))
        self.assertIn("and 965 more", text)
        self.assertIn("And 5 more.", self.page_texts(".//p"))


class Blocks(ReportTest):
    def test_leak_in_summary_and_calls_is_listed_once(self):
        text = self.report_on(alloc(0x1000, 2048), summary(live=2048))
        self.assertEqual(table(text, "Leaks"), [["pid 7", "device 0", "async", "2 KiB"]])

    def test_memory_held_at_a_crash_is_no_leak(self):
        text = self.report_on(alloc(0x1000, 2048))
        self.assertIn("1 process wrote no summary", text)
        self.assertIn("Leaks\n  Unknown", text)
        self.assertEqual(table(text, "Processes"), [["pid 7", "0 s", "2 KiB", "0 B", "no summary"]])

    def test_failed_free_frees_nothing(self):
        text = self.report_on(alloc(0x1000, 100), free(0x1000, result=1), free(0))
        self.assertEqual(self.in_use(), [100])
        self.assertEqual(
            table(text, "Failed calls"), [["1", "1", "cuMemFreeAsync", "1 (invalid value)"]]
        )
        self.assertNotIn("no known allocation", text)

    def test_free_logged_after_another_threads_reuse_frees_the_earlier_block(self):
        reuse = alloc(0x1000, 100, thread=1) + alloc(0x1000, 30, thread=2)
        self.report_on(reuse, free(0x1000, thread=1))
        self.assertEqual(self.in_use(), [100, 0, 30])
        for order in ((1, 2), (2, 1)):
            text = self.report_on(reuse, *(free(0x1000, thread=thread) for thread in order))
            self.assertEqual(self.in_use(), [100, 0, 30, 0])
            self.assertNotIn("no known allocation", text)

    def test_block_that_went_with_its_context_does_not_swallow_a_later_free(self):
        for later in (free(0x1000), free(0x1000, thread=2, at=5)):
            self.report_on(alloc(0x1000, 100), alloc(0x1000, 30), later)
            self.assertEqual(self.in_use(), [100, 0, 30, 0])

    def test_free_counts_on_the_device_of_its_allocation(self):
        self.report_on(alloc(0x1000, 100, device=1), free(0x1000, device=0))
        self.assertEqual([entry["name"] for entry in self.trace("C")], ["device 1", "device 1"])

    def test_one_unmap_undoes_adjacent_mappings(self):
        maps = (call("cuMemMap", address, bytes=0x1000) for address in (0x1000, 0x2000, 0x3000))
        self.report_on(*maps, call("cuMemUnmap", 0x1000, bytes=0x2000))
        self.assertEqual(self.in_use(), [0x1000, 0x2000, 0x3000, 0x2000, 0x1000])

    def test_free_of_an_unknown_block_is_noted(self):
        self.assertIn("1 free matches no known allocation", self.report_on(free(0x1000)))
        self.assertEqual(self.rmm_rows("Action"), [])


if __name__ == "__main__":
    unittest.main()
