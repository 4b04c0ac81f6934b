package filestore

import (
	"os"
	"path/filepath"
	"sync"
	"time"
)

const watchEvery = 200 * time.Millisecond

// sleepers has the stores that wait for their file to appear, by folder. That happens in an upgrade, when the Caddy
// before this one still runs. One goroutine lists each folder, however many rings sleep in it.
var sleepers = struct {
	sync.Mutex
	byFolder map[string]*watch
}{byFolder: map[string]*watch{}}

type watch struct {
	// byName has the function that wakes each store, under its file's name. For a moment of a reload, two stores can have one file.
	byName map[string]map[*Store]func()
	stop   chan struct{}
}

// Sleep implements pin.Sleeper.
func (f *Store) Sleep(wake func()) {
	folder, name := filepath.Dir(f.path), filepath.Base(f.path)
	sleepers.Lock()
	defer sleepers.Unlock()
	w := sleepers.byFolder[folder]
	if w == nil {
		w = &watch{byName: map[string]map[*Store]func(){}, stop: make(chan struct{})}
		sleepers.byFolder[folder] = w
		go w.run(folder)
	}
	if w.byName[name] == nil {
		w.byName[name] = map[*Store]func(){}
	}
	w.byName[name][f] = wake
	f.watch = w
}

func (f *Store) stopWatching() {
	w := f.watch
	if w == nil {
		return
	}
	f.watch = nil
	name := filepath.Base(f.path)
	sleepers.Lock()
	defer sleepers.Unlock()
	delete(w.byName[name], f)
	if len(w.byName[name]) == 0 {
		delete(w.byName, name)
	}
	if len(w.byName) == 0 {
		delete(sleepers.byFolder, filepath.Dir(f.path))
		close(w.stop)
	}
}

func (w *watch) run(folder string) {
	ticker := time.NewTicker(watchEvery)
	defer ticker.Stop()
	for {
		select {
		case <-w.stop:
			return
		case <-ticker.C:
			w.wake(namesIn(folder))
		}
	}
}

func (w *watch) wake(names []string) {
	sleepers.Lock()
	defer sleepers.Unlock()
	for _, name := range names {
		for _, wake := range w.byName[name] {
			wake()
		}
	}
}

// namesIn takes a folder that cannot be read for an empty one. A ring reports that once it has something to write.
func namesIn(folder string) []string {
	open, err := os.Open(folder)
	if err != nil {
		return nil
	}
	names, _ := open.Readdirnames(0)
	_ = open.Close()
	return names
}
