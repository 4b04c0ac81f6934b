package catalog

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// formatVersion is that of the file, which docs/formats.md describes.
const formatVersion = 1

const fileEnding = ".json"

// stored is the content of the file.
type stored struct {
	Version int                   `json:"version"`
	Source  string                `json:"source,omitempty"`
	Pools   map[string]PoolRecord `json:"pools"`
}

// Owner is the ring that a Memory belongs to.
type Owner struct {
	Folder, Name string
	// IsNamed is set if the config gives the name. Any other name may change when a ring is added.
	IsNamed bool
	// Addresses has the canonical addresses of a pool that is listed in the config, and Source a hash of a dynamic one's source.
	Addresses []string
	Source    string
}

// file is a Memory's tie to the disk.
type file struct {
	owner atomic.Pointer[Owner]
	// saveMu keeps an older state from being written over a newer one.
	saveMu sync.Mutex
	// hasWaiter is set while a save waits for saveMu.
	hasWaiter atomic.Bool
	// failure is nil unless the last save has failed.
	failure atomic.Pointer[error]
}

func (o *Owner) path() string { return filepath.Join(o.Folder, url.QueryEscape(o.Name)+fileEnding) }

// Open ties the memory to a ring's file. The first call reads that, and the memory is empty after an error.
func (m *Memory) Open(o Owner) error {
	before := m.file.owner.Swap(&o)
	if before != nil {
		if before.path() != o.path() && m.all() != nil {
			go m.Save()
		}
		return nil
	}
	content, err := readFile(o.path())
	if others := o.readOthers(); !o.IsNamed && !o.wrote(content) {
		if found := slices.IndexFunc(others, o.wrote); found >= 0 {
			content = others[found]
		}
	}
	if content.Pools != nil {
		m.pools.Store(&content.Pools)
	}
	return err
}

// wrote reports whether a file has the ring's source or one of its servers.
func (o *Owner) wrote(content stored) bool {
	if o.Source != "" {
		return content.Source == o.Source
	}
	return slices.ContainsFunc(o.Addresses, func(address string) bool {
		_, has := content.Pools[""].Servers[address]
		return has
	})
}

// readOthers returns the files of other names. It removes those that no ring has written for a long time.
func (o *Owner) readOthers() (others []stored) {
	// A folder that cannot be read has given an error for the ring's own file.
	entries, _ := os.ReadDir(o.Folder)
	for _, entry := range entries {
		path := filepath.Join(o.Folder, entry.Name())
		info, err := entry.Info()
		if err != nil || path == o.path() || !strings.HasSuffix(path, fileEnding) {
			continue
		}
		content, err := readFile(path)
		switch {
		case err != nil:
		case time.Since(info.ModTime()) > unusedLife:
			_ = os.Remove(path)
		default:
			others = append(others, content)
		}
	}
	return others
}

// readFile gives the zero value for a file that does not exist.
func readFile(path string) (stored, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return stored{}, nil
	}
	if err != nil {
		return stored{}, err
	}
	var content stored
	if err := json.Unmarshal(text, &content); err != nil {
		return stored{}, fmt.Errorf("%s is damaged: %w", path, err)
	}
	if content.Version != formatVersion {
		return stored{}, fmt.Errorf("%s has the format version %d, and this release reads %d", path, content.Version, formatVersion)
	}
	for _, pool := range content.Pools {
		for _, server := range pool.Servers {
			slices.Sort(server.Models)
		}
	}
	return content, nil
}

// Save writes the memory to its file. SaveError tells how that has gone.
// It leaves that to a save which is waiting already, so that saves do not pile up behind a disk that hangs.
func (m *Memory) Save() {
	if m.file.hasWaiter.Swap(true) {
		return
	}
	m.file.saveMu.Lock()
	defer m.file.saveMu.Unlock()
	m.file.hasWaiter.Store(false)
	owner := m.file.owner.Load()
	text, _ := json.Marshal(stored{Version: formatVersion, Source: owner.Source, Pools: m.all()})
	if err := replaceFile(owner.path(), text); err != nil {
		m.file.failure.Store(&err)
		return
	}
	m.file.failure.Store(nil)
}

// SaveError returns nil unless the last Save has failed.
func (m *Memory) SaveError() error {
	if failure := m.file.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// replaceFile leaves either the old content or the new, also after a crash.
func replaceFile(path string, text []byte) error {
	folder := filepath.Dir(path)
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return err
	}
	temporary, err := os.CreateTemp(folder, "saving-*")
	if err != nil {
		return err
	}
	_, err = temporary.Write(text)
	if err = errors.Join(err, temporary.Sync(), temporary.Close()); err == nil {
		err = os.Rename(temporary.Name(), path)
	}
	if err != nil {
		_ = os.Remove(temporary.Name())
	}
	return err
}
