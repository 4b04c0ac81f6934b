package pin

import (
	"bytes"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// disk is one process's use of a folder.
type disk struct {
	*Table
	*fileStore
	own Local
}

func openDisk(t *testing.T, folder string) (*disk, News, error) {
	o := Options{Idle: time.Hour, Max: 100_000, Store: "file", Folder: folder}
	d := &disk{Table: NewTable(o), own: Local{Running: true, Drains: map[string]Drain{}}}
	d.fileStore = Open(d.Table, "sessions", o).(*fileStore)
	t.Cleanup(d.kill)
	news, err := d.sync()
	return d, news, err
}

func (d *disk) sync() (News, error) {
	d.next = time.Time{}
	news, err := d.Sync(d.own)
	if news.Drains != nil {
		d.own.Drains, d.own.Edited = news.Drains, nil
	}
	return news, err
}

func (d *disk) kill() { _ = d.fileStore.lock.Close() }

// fill saves two frames of 50 pins and a drain.
func fill(t *testing.T, folder string) *disk {
	d, _, err := openDisk(t, folder)
	for n := 0; n < 100 && err == nil; n++ {
		if use(d.Table, n, []Member{a, b}[n%2]); n%50 == 49 {
			d.own.Drains, d.own.Edited = map[string]Drain{"a:1": {Names: []string{"a:1"}}}, []string{"a:1"}
			_, err = d.sync()
		}
	}
	check(t, err)
	return d
}

func TestACleanStopLosesNothingAndPinsStillExpire(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		folder := t.TempDir()
		d := fill(t, folder)
		d.End(digest(0))
		d.Swap(digest(1), b, a)
		time.Sleep(50 * time.Minute)
		use(d.Table, 2, b)
		check(t, d.Close(d.own))

		d, news, err := openDisk(t, folder)
		if counts := d.ByMember(); err != nil || news.Damage != nil || counts["a:1"] != 50 || counts["b:1"] != 49 || len(news.Drains) != 1 {
			t.Fatalf("%v, with %+v, %v", counts, news, err)
		}
		time.Sleep(59 * time.Minute)
		if d.Sweep(); !has(d.Table, 1) || !has(d.Table, 2) || d.size.Load() != 2 {
			t.Errorf("%v are left, want the one that was open and the one used late", d.ByMember())
		}
		d.kill()
		time.Sleep(time.Hour)
		if d, _, err = openDisk(t, folder); err != nil || d.size.Load() != 0 {
			t.Errorf("%v were loaded after their time, or %v", d.ByMember(), err)
		}
	})
}

func TestTheFileGrowsWithKeysAndNotWithRequests(t *testing.T) {
	d := fill(t, t.TempDir())
	for n := range 10_000 {
		if use(d.Table, n%100, a); n%1000 == 999 {
			_, err := d.sync()
			check(t, err)
		}
	}
	if d.records > 200 {
		t.Errorf("%d records for 100 keys", d.records)
	}
	for n := range 3 * spareRecords {
		use(d.Table, 100+n, a)
		if d.End(digest(100 + n)); n%1000 == 999 {
			_, err := d.sync()
			check(t, err)
		}
	}
	if info, err := os.Stat(d.path); err != nil || info.Size() > int64(recordSize*(spareRecords+5000)) || info.Mode().Perm() != 0o600 {
		t.Errorf("%+v, %v", info, err)
	}
}

func TestADamagedFileIsSetAsideAndWhatPrecedesTheDamageKept(t *testing.T) {
	d := fill(t, t.TempDir())
	whole, err := os.ReadFile(d.path)
	check(t, err)
	garbled := bytes.Clone(whole)
	garbled[len(whole)-20]++
	for content, kept := range map[string]int{string(whole[:len(whole)-1]): 50, string(garbled): 50, "": 0, "nonsense\n": 0, string(whole) + "\xff\xff\xff\xff\xff\xff\xff\xff": 100} {
		folder := t.TempDir()
		check(t, os.WriteFile(filepath.Join(folder, "sessions.pins"), []byte(content), 0o600))
		d, news, err := openDisk(t, folder)
		aside, _ := os.ReadFile(d.path + ".damaged")
		if err != nil || !errors.Is(news.Damage, errDamaged) || int(d.size.Load()) != kept || string(aside) != content {
			t.Errorf("kept %d of %d, with %v and %v", d.size.Load(), kept, news.Damage, err)
		}
		d.kill()
		if d, news, _ = openDisk(t, folder); news.Damage != nil || int(d.size.Load()) != kept {
			t.Errorf("at the next start: %d of %d, with %v", d.size.Load(), kept, news.Damage)
		}
	}
}

func TestAFileOfALaterVersionIsLeftAlone(t *testing.T) {
	folder := t.TempDir()
	const later = fileMagic + "2\nwho knows"
	check(t, os.WriteFile(filepath.Join(folder, "sessions.pins"), []byte(later), 0o600))
	d, _, err := openDisk(t, folder)
	use(d.Table, 1, a)
	check(t, d.Close(d.own))
	if content, _ := os.ReadFile(d.path); !errors.Is(err, errLaterVersion) || string(content) != later {
		t.Errorf("%v, and the file has %q", err, content)
	}
}

func TestASecondProcessRunsFromMemoryUntilTheFolderIsFree(t *testing.T) {
	folder := t.TempDir()
	first := fill(t, folder)
	second, _, err := openDisk(t, folder)
	if err == nil || !strings.Contains(err.Error(), "another process") || use(second.Table, 0, b) != b {
		t.Fatal(err)
	}
	first.kill()
	_, err = second.sync()
	check(t, err)
	second.kill()
	if third, _, _ := openDisk(t, folder); use(third.Table, 0, a) != b || third.size.Load() != 100 {
		t.Errorf("%v", third.ByMember())
	}
}

func TestNothingIsWrittenBeforeTheConfigRuns(t *testing.T) {
	o := Options{Idle: time.Hour, Max: 10, Store: "file", Folder: t.TempDir()}
	table := NewTable(o)
	store := Open(table, "../A/b", o).(*fileStore)
	use(table, 1, a)
	_, err := store.Sync(Local{})
	check(t, errors.Join(err, store.Close(Local{})))
	if _, err := os.Stat(store.path); err == nil || filepath.Dir(store.path) != o.Folder {
		t.Errorf("%s: %v", store.path, err)
	}
}

// The fixture was written at the start of 2000, which is where a bubble's clock begins. It must never be written again.
func TestFormat1StillOpens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		folder := t.TempDir()
		check(t, os.CopyFS(folder, os.DirFS("testdata/format1")))
		d, news, err := openDisk(t, folder)
		if err != nil || news.Damage != nil || !maps.Equal(d.ByMember(), map[string]int{"a:1": 50, "b:1": 49}) ||
			!reflect.DeepEqual(news.Drains, map[string]Drain{"a:1": {Names: []string{"a:1"}}}) {
			t.Fatalf("%v, with %+v, %v", d.ByMember(), news, err)
		}
		if has(d.Table, 0) || use(d.Table, 1, b) != a || use(d.Table, 3, a) != b {
			t.Error("a key has lost its member")
		}
	})
}
