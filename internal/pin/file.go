package pin

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gofrs/flock"
)

const (
	saveEvery = time.Second
	// The file is written afresh once it holds twice as many records as there are pins, and this many more.
	spareRecords = 20_000
)

// fileStore appends changes to one file.
type fileStore struct {
	table   *Table
	path    string
	lock    *flock.Flock
	latency atomic.Int64

	// loaded is set once the file has been read under the lock, and glimpsed once it has been read without.
	loaded, glimpsed bool
	// damage is what is wrong with a file that has yet to be set aside.
	damage error
	// whole is set while the file holds every pin but for the table's changes.
	whole   bool
	records int64
	next    time.Time
	failure error
}

var unsafeInFileName = regexp.MustCompile(`[^a-z0-9_-]`)

func newFileStore(t *Table, ring, folder string) *fileStore {
	name := unsafeInFileName.ReplaceAllString(ring, "_")
	if sum := sha256.Sum256([]byte(ring)); name != ring || len(name) > 64 {
		name = fmt.Sprintf("%.64s.%x", name, sum[:8])
	}
	path := filepath.Join(folder, name+".pins")
	return &fileStore{table: t, path: path, lock: flock.New(path + ".lock")}
}

func (f *fileStore) Latency() time.Duration { return time.Duration(f.latency.Load()) }

func (f *fileStore) Sync(own Local) (news News, err error) {
	if time.Now().Before(f.next) {
		return news, f.failure
	}
	f.next = time.Now().Add(saveEvery)
	if !f.loaded {
		var stored map[string]Drain
		if stored, f.failure = f.load(); stored != nil {
			// The drains that this process knows are newer.
			for _, address := range own.Edited {
				delete(stored, address)
			}
			maps.Copy(stored, own.Drains)
			own.Drains, news.Drains = stored, stored
		}
		f.whole = f.whole && len(own.Edited) == 0
	}
	if f.loaded && own.Running {
		news.Damage = f.setAside()
		if f.failure = f.save(own); f.failure == nil {
			news.Drains = own.Drains
		}
	}
	return news, f.failure
}

func (f *fileStore) Close(own Local) (err error) {
	if f.loaded && own.Running {
		err = errors.Join(f.setAside(), f.save(own))
	}
	return errors.Join(err, f.lock.Close())
}

func (f *fileStore) load() (drains map[string]Drain, err error) {
	locked := false
	if err = os.MkdirAll(filepath.Dir(f.path), 0o700); err == nil {
		locked, err = f.lock.TryLock()
	}
	switch {
	case err != nil && !f.glimpsed:
		// A folder that cannot be written may still have pins to read.
		f.glimpsed = true
		drains, _ = f.read()
		return drains, err
	case err != nil:
		return nil, err
	case !locked:
		return nil, fmt.Errorf("another process holds %s; give each Caddy its own folder, or share pins with store redis", f.lock.Path())
	}
	empty := f.table.size.Load() == 0
	switch drains, err = f.read(); {
	case errors.Is(err, errDamaged):
		f.damage = err
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return nil, err
	}
	f.loaded, f.whole = true, err == nil && empty
	return drains, nil
}

func (f *fileStore) read() (map[string]Drain, error) {
	file, err := os.Open(f.path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	t, now := f.table, f.table.now()
	drains, err := readFile(file, func(r record) {
		f.records++
		t.restore(r, now)
		t.evict()
	})
	for i := range t.shards {
		t.shards[i].reorder()
	}
	if err != nil {
		return drains, fmt.Errorf("cannot read %s: %w", f.path, err)
	}
	return drains, nil
}

func (f *fileStore) setAside() (damage error) {
	if damage, f.damage = f.damage, nil; damage == nil {
		return nil
	}
	aside := f.path + ".damaged"
	return errors.Join(fmt.Errorf("%w; what comes before the damage is kept, and the file is set aside as %s", damage, aside), os.Rename(f.path, aside))
}

func (f *fileStore) save(own Local) (err error) {
	start := time.Now()
	if f.whole && f.records < 2*f.table.size.Load()+spareRecords {
		err = f.append(own)
	} else {
		err = f.rewrite(own)
	}
	f.whole = err == nil
	f.latency.Store(int64(time.Since(start)))
	return err
}

func (f *fileStore) append(own Local) error {
	var records []record
	for i := range f.table.shards {
		records = append(records, f.table.changes(&f.table.shards[i], false)...)
	}
	if len(records)+len(own.Edited) == 0 {
		return nil
	}
	file, err := os.OpenFile(f.path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	before, err := file.Stat()
	if err == nil {
		if err = cmp.Or(writeFrame(file, own.Drains, nil), f.write(file, records)); err != nil {
			// Half a frame would pass for damage at the next start.
			_ = os.Truncate(f.path, before.Size())
		}
	}
	return cmp.Or(err, file.Sync(), file.Close())
}

func (f *fileStore) write(file *os.File, records []record) error {
	for frame := range slices.Chunk(records, recordsPerFrame) {
		if err := writeFrame(file, nil, frame); err != nil {
			return err
		}
	}
	f.records += int64(len(records))
	return nil
}

// rewrite replaces the file only once the new one is whole.
func (f *fileStore) rewrite(own Local) error {
	fresh := f.path + ".new"
	_ = os.Remove(fresh)
	file, err := os.OpenFile(fresh, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(fresh) }()
	f.records = 0
	if _, err = fmt.Fprintf(file, "%s%d\n", fileMagic, fileVersion); err == nil {
		err = writeFrame(file, own.Drains, nil)
	}
	for i := 0; i < len(f.table.shards) && err == nil; i++ {
		err = f.write(file, f.table.changes(&f.table.shards[i], true))
	}
	if err = cmp.Or(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(fresh, f.path)
}
