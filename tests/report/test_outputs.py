"""The page, the trace and RMM's format."""

import os
import re
import unittest

from reports import OUTPUTS, START, ReportTest, alloc, call, decision, event, free, summary

HOSTILE = '</td><script>alert(1)</script>&amp;"\\\0\x1b[2J\r\n\x9b\u202e\uffff]]>{"schema":'


class Page(ReportTest):
    def lines(self):
        return [path.get("d") for path in self.page().iter("path") if len(path) > 0]

    def test_long_log_is_thinned_without_losing_a_spike(self):
        rounds = (
            alloc(0x1000, 4096 if n == 777 else 1024, at=n) + free(0x1000, at=n)
            for n in range(1200)
        )
        self.run_report(self.write("log.jsonl", "".join(rounds)), "--html", "out.html")
        (line,) = self.lines()
        self.assertTrue(200 < line.count("H") <= 513)
        self.assertEqual(self.page_texts(".//div[@class='y']/span")[-1], "4 KiB")
        (spike,) = re.findall(r"H([\d.]+)V\d+V0V", line)
        self.assertAlmostEqual(float(spike), 1000 * 777 / 1199, delta=4)

    def test_histogram_has_a_row_for_each_power_of_two(self):
        self.report_on(alloc(0x1000, 1024), alloc(0x2000, 513), alloc(0x3000, 2049))
        limits = self.page_texts(".//span[@class='limit']")
        self.assertEqual(limits, ["\u2264 1 KiB", "\u2264 2 KiB", "\u2264 4 KiB"])
        self.assertEqual(self.page_texts(".//span[@class='count']"), ["2", "0", "1"])

    def test_chart_of_many_processes_shows_the_highest(self):
        self.report_on(*(alloc(0x1000, pid, pid=pid) for pid in range(1, 11)))
        legend = self.page_texts(".//li")
        self.assertEqual(legend, [f"pid {n}, device 0: peak {n} B" for n in range(10, 2, -1)])

    def test_log_without_calls_gets_advice_instead_of_a_chart(self):
        done = self.run_report(self.write("log.jsonl", decision() + summary()), *OUTPUTS)
        self.assertIn("POOLSHIM_LOG_LEVEL=call", done.stderr)
        self.assertIn("POOLSHIM_LOG_LEVEL=call", "".join(self.page().itertext()))
        self.assertIsNone(self.page().find(".//svg"))

    def test_extreme_numbers_are_drawn_within_the_chart(self):
        self.report_on(alloc(1, (1 << 64) - 1), alloc(2, 1 << 51, at=9), alloc(3, 1, at=-START))
        numbers = [float(number) for number in re.split("[MHV ]", self.lines()[0])[1:]]
        self.assertTrue(all(0 <= number <= 1000 for number in numbers), numbers)
        self.assertEqual(self.page_texts(".//span[@class='limit']")[-1], "\u2264 16 EiB")


class AnyBytes(ReportTest):
    def test_every_output_stays_valid_and_inert(self):
        log = (
            decision(device_name=HOSTILE, feature=HOSTILE, choice=HOSTILE, reason="\xe9" * 9999)
            + event("warning", message=HOSTILE, call=HOSTILE, library=HOSTILE)
            + event("emulated", kind=HOSTILE, call=HOSTILE, library=HOSTILE)
            + call(HOSTILE, 1, result=1)
            + alloc(0x1000, 100)
            + summary(feature=HOSTILE, live=1)
        )
        name = self.write(os.fsdecode(b'<img src=x>\xff\x1b\n",.jsonl'), log)
        self.run_report(name, *OUTPUTS)
        text = self.run_report(name, self.write("plain.jsonl", ""), *OUTPUTS).stdout

        self.assertTrue(text.replace("\n", "").isprintable())
        elements = list(self.page().iter())
        self.assertFalse({"script", "img", "link"} & {element.tag for element in elements})
        self.assertFalse({"src", "href"} & {key for element in elements for key in element.attrib})
        cells = self.page_texts(".//td")
        self.assertIn('<img src=x>\ufffd\\x1b\\x0a",.jsonl', cells)
        self.assertTrue(any(str(cell).startswith("</td><script>") for cell in cells))
        self.assertIn(HOSTILE, [entry["name"] for entry in self.trace("i")])
        self.assertEqual(self.rmm_rows("Action", "Size"), [("allocate", "100")])


class Conversions(ReportTest):
    def test_csv_is_rmms_format_for_device_memory(self):
        self.report_on(
            alloc(0x302000000, 4096, stream="0x2", at=3723.000045, thread=9),
            call("cuMemAllocHost", 0x7000, bytes=64),
            event("call", call="cuMemAlloc", result=2, bytes=1 << 40, thread=9, at=3724),
            call("cuMemFree", 0x302000000, at=3725.5),
        )
        self.assertEqual(
            (self.folder / "out.csv").read_text(),
            "Thread,Time,Action,Pointer,Size,Stream\n"
            "9,01:02:03.000045,allocate,0x302000000,4096,0x2\n"
            "9,01:02:04.000000,allocate failure,0x0,1099511627776,0\n"
            "1,01:02:05.500000,free,0x302000000,4096,0\n",
        )

    def test_csv_keeps_equal_addresses_of_two_processes_apart(self):
        self.report_on(alloc(0x1000, 1, pid=1), alloc(0x1000, 2, pid=2), free(0x1000, pid=1))
        self.assertEqual(
            self.rmm_rows("Pointer", "Size"),
            [("0x1000", "1"), ("0x1000000001000", "2"), ("0x1000", "1")],
        )

    def test_trace_has_every_event_in_microseconds(self):
        self.report_on(decision(), alloc(0x1000, 100, at=0.000123, thread=9), summary(at=1))
        (process,) = self.trace("M")
        self.assertEqual(process["args"], {"name": "pid 7"})
        instants = self.trace("i")
        self.assertEqual(
            [(entry["name"], entry["ts"] - START * 10**6, entry["s"]) for entry in instants],
            [("async -> pool", 0, "p"), ("cuMemAllocAsync", 123, "t"), ("summary", 10**6, "p")],
        )
        self.assertEqual({entry["pid"] for entry in instants}, {process["pid"]})
        self.assertEqual(instants[1]["tid"], 9)
        self.assertEqual(
            instants[1]["args"], {"result": 0, "bytes": 100, "pointer": "0x1000", "device": 0}
        )

    def test_output_on_stdout_moves_the_text_to_stderr(self):
        done = self.run_report(self.write("log.jsonl", alloc(1, 1)), "--rmm-csv", "-")
        self.assertEqual(len(done.stdout.splitlines()), 2)
        self.assertIn("1 event from 1 process", done.stderr)


if __name__ == "__main__":
    unittest.main()
