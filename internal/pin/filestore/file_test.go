package filestore

import (
	"bytes"
	"errors"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin/storetest"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

var a, b, none = storetest.A, storetest.B, pin.Member{}

func TestContract(t *testing.T) {
	storetest.Contract(t, func(t *testing.T) storetest.Opener {
		folder := t.TempDir()
		return func(table *pin.Table) pin.Store { return Open(table, "sessions", folder) }
	})
}

// disk is one process's use of a folder.
type disk struct {
	*storetest.Process
	file *Store
}

func openDisk(t *testing.T, folder string) (*disk, pin.News, error) {
	d := &disk{Process: storetest.Start(t, func(table *pin.Table) pin.Store { return Open(table, "sessions", folder) }, time.Hour)}
	d.file = d.Store.(*Store)
	t.Cleanup(d.kill)
	news, err := d.sync()
	return d, news, err
}

func (d *disk) sync() (pin.News, error) {
	d.file.next = time.Time{}
	return d.Round()
}

func (d *disk) kill() { _ = d.file.lock.Close() }

// use is one whole request, which the ring would place on the given member.
func (d *disk) use(n int, placed pin.Member) pin.Member {
	use, found := d.Open(storetest.Digest(n))
	if !found {
		use, _ = d.Swap(pin.Record{Digest: storetest.Digest(n), Member: placed})
	}
	use.Release()
	return use.Member
}

// fill saves two frames of 50 pins and a drain.
func fill(t *testing.T, folder string) *disk {
	d, _, err := openDisk(t, folder)
	for n := 0; n < 100 && err == nil; n++ {
		if d.use(n, []pin.Member{a, b}[n%2]); n%50 == 49 {
			d.Drains.Add("a:1", []string{"a:1"}, nil)
			_, err = d.sync()
		}
	}
	check(t, err)
	return d
}

func TestACleanStopLosesNothingAndPinsStillExpire(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		folder := t.TempDir()
		d := fill(t, folder)
		d.Swap(pin.Record{Digest: storetest.Digest(1), Member: a, From: b})
		time.Sleep(50 * time.Minute)
		d.use(2, b)
		d.Stop()

		d, news, err := openDisk(t, folder)
		if counts := d.ByMember(); err != nil || news.Damage != nil || counts["a:1"] != 51 || counts["b:1"] != 49 || len(news.Drains) != 1 {
			t.Fatalf("%v, with %+v, %v", counts, news, err)
		}
		time.Sleep(59 * time.Minute)
		d.Sweep()
		if d.Want(none, a, a); d.Size() != 2 {
			t.Errorf("%v are left, want the one that was open and the one used late", d.ByMember())
		}
		d.kill()
		time.Sleep(time.Hour)
		if d, _, err = openDisk(t, folder); err != nil || d.Size() != 0 {
			t.Errorf("%v were loaded after their time, or %v", d.ByMember(), err)
		}
	})
}

func TestTheFileGrowsWithKeysAndNotWithRequests(t *testing.T) {
	d := fill(t, t.TempDir())
	for n := range 10_000 {
		if d.use(n%100, a); n%1000 == 999 {
			_, err := d.sync()
			check(t, err)
		}
	}
	if d.file.records > 200 {
		t.Errorf("%d records for 100 keys", d.file.records)
	}
	for n := range 3 * spareRecords {
		d.use(100+n, pin.Named("gone"))
		if n%1000 == 999 {
			d.EndAll([]string{"gone"})
			_, err := d.sync()
			check(t, err)
		}
	}
	if info, err := os.Stat(d.file.path); err != nil || info.Size() > int64(recordSize*(spareRecords+5000)) || info.Mode().Perm() != 0o600 {
		t.Errorf("%+v, %v", info, err)
	}
}

func TestADamagedFileIsSetAsideAndWhatPrecedesTheDamageKept(t *testing.T) {
	d := fill(t, t.TempDir())
	whole, err := os.ReadFile(d.file.path)
	check(t, err)
	garbled := bytes.Clone(whole)
	garbled[len(whole)-20]++
	for content, kept := range map[string]int{string(whole[:len(whole)-1]): 50, string(garbled): 50, "": 0, "nonsense\n": 0, string(whole) + "\xff\xff\xff\xff\xff\xff\xff\xff": 100} {
		folder := t.TempDir()
		check(t, os.WriteFile(filepath.Join(folder, "sessions.pins"), []byte(content), 0o600))
		d, news, err := openDisk(t, folder)
		aside, _ := os.ReadFile(d.file.path + ".damaged")
		if err != nil || !errors.Is(news.Damage, errDamaged) || int(d.Size()) != kept || string(aside) != content {
			t.Errorf("kept %d of %d, with %v and %v", d.Size(), kept, news.Damage, err)
		}
		d.kill()
		if d, news, _ = openDisk(t, folder); news.Damage != nil || int(d.Size()) != kept {
			t.Errorf("at the next start: %d of %d, with %v", d.Size(), kept, news.Damage)
		}
	}
}

func TestAFileOfALaterVersionIsLeftAlone(t *testing.T) {
	folder := t.TempDir()
	const later = fileMagic + "2\nwho knows"
	check(t, os.WriteFile(filepath.Join(folder, "sessions.pins"), []byte(later), 0o600))
	d, _, err := openDisk(t, folder)
	d.use(1, a)
	d.Stop()
	if content, _ := os.ReadFile(d.file.path); !errors.Is(err, errLaterVersion) || string(content) != later {
		t.Errorf("%v, and the file has %q", err, content)
	}
}

func TestASecondProcessFollowsTheFileUntilItIsFree(t *testing.T) {
	folder := t.TempDir()
	first := fill(t, folder)
	second, _, err := openDisk(t, folder)
	if err == nil || !strings.Contains(err.Error(), "another process") || second.use(0, b) != a || !second.Drained("a:1") {
		t.Fatal(err, second.ByMember())
	}
	second.Put(1, b, a, 0)
	second.Drains.Remove("a:1")
	for round, n := range []int{100, 101} {
		// The second has guessed an id that the first has issued.
		second.use(n, b)
		first.Put(n, none, a, pin.Learned)
		first.Put(2*round+2, a, b, 0)
		first.file.whole = round == 0
		_, err = first.sync()
		check(t, err)
		if _, _ = second.sync(); second.use(n, b) != a || second.use(2*round+2, a) != b {
			t.Errorf("in round %d it has not followed", round)
		}
	}
	first.kill()
	_, err = second.sync()
	check(t, err)
	second.kill()
	third, _, _ := openDisk(t, folder)
	if third.Want(a, a, b, b, b); third.Size() != 102 || third.Drained("a:1") {
		t.Errorf("%v, with %v", third.ByMember(), third.Drains.Active())
	}
}

func TestARingsNameStaysInTheFolder(t *testing.T) {
	if path := Open(pin.NewTable(pin.Limits{}), "../A/b", "folder").path; filepath.Dir(path) != "folder" {
		t.Error(path)
	}
}

// readsOnlyWhatWasWritten holds for any bytes that differ from a file's in some places.
func readsOnlyWhatWasWritten(t *testing.T, content []byte, written map[pin.Record]bool) {
	var at reading
	_ = at.resume(bytes.NewReader(content), func(r pin.Record) {
		if written != nil && !written[r] {
			t.Fatalf("%+v was never written", r)
		}
	})
	if at.offset > int64(len(content)) {
		t.Fatalf("read %d of %d bytes", at.offset, len(content))
	}
}

func TestDamageNeverMakesUpAPin(t *testing.T) {
	whole, err := os.ReadFile("testdata/format1/sessions.pins")
	check(t, err)
	written, random := map[pin.Record]bool{}, rand.New(rand.NewPCG(1, 1))
	check(t, new(reading).resume(bytes.NewReader(whole), func(r pin.Record) { written[r] = true }))
	for range 3000 {
		content := bytes.Clone(whole[:1+random.IntN(len(whole))])
		content[random.IntN(len(content))] = byte(random.Uint32())
		readsOnlyWhatWasWritten(t, content, written)
	}
}

// The content also goes into a frame with a right checksum, which would otherwise stop nearly all input.
func FuzzAnyFile(f *testing.F) {
	f.Add([]byte(`{"members":["a"],"drains":{"a":{"names":["a"]}}}` + "\n" + strings.Repeat("\x00", recordSize)))
	f.Add([]byte(fileMagic + "1\n\x01\x00\x00\x00"))
	f.Fuzz(func(t *testing.T, content []byte) {
		readsOnlyWhatWasWritten(t, content, nil)
		table := pin.NewTable(pin.Limits{Idle: time.Hour, Max: 2})
		if _, _ = readFrame(content, func(r pin.Record) { table.Restore(r, 1, table.Now()) }); table.Size() > 2 {
			t.Errorf("%d pins", table.Size())
		}
	})
}

// The frame is spelled out, since it is a stored format.
func TestAFrameWithLivesStillOpens(t *testing.T) {
	var until []int64
	frame := `{"members":["a:1"],"until":[0,1900000000]}` + "\n" + strings.Repeat("\x00", 2*recordSize)
	_, err := readFrame([]byte(frame), func(r pin.Record) { until = append(until, r.Until) })
	if err != nil || !reflect.DeepEqual(until, []int64{0, 1_900_000_000_000}) {
		t.Error(until, err)
	}
}

// The fixture was written at the start of 2000, which is where a bubble's clock begins. It must never be written again.
func TestFormat1StillOpens(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		folder := t.TempDir()
		check(t, os.CopyFS(folder, os.DirFS("testdata/format1")))
		d, news, err := openDisk(t, folder)
		if err != nil || news.Damage != nil || !maps.Equal(d.ByMember(), map[string]int{"a:1": 50, "b:1": 49}) ||
			!reflect.DeepEqual(news.Drains, map[string]fleet.Drain{"a:1": {Names: []string{"a:1"}}}) {
			t.Fatalf("%v, with %+v, %v", d.ByMember(), news, err)
		}
		if d.Find(0).Member != none || d.use(1, b) != a || d.use(3, a) != b {
			t.Error("a key has lost its member")
		}
	})
}
